// Tensors between Python and C++. None is an undefined tensor.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

namespace flashcomm::python {

namespace py = pybind11;

inline const at::Tensor& tensor_of(py::handle object) {
  static const at::Tensor undefined;
  if (object.is_none()) return undefined;
  if (!THPVariable_Check(object.ptr()))
    throw py::type_error("expected a tensor, not " + py::repr(object).cast<std::string>());
  return THPVariable_Unpack(object.ptr());
}

inline py::object object_of(const at::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

}  // namespace flashcomm::python
