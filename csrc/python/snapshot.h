// Tells whether anything in some modules has changed: an attribute, a child, a hook, or where a weight lies.
#pragma once

#include <algorithm>
#include <vector>

#include "python/tensors.h"

namespace flashcomm::python {

// It compares identities and touches no value but tensors, so a model's hundreds of modules take microseconds.
class Snapshot {
 public:
  // Of the classes of `objects`, and of all that `dicts` hold. It owns nothing, since the garbage collector could not
  // see through it: all that it points to is added to `held`, which the caller must keep.
  Snapshot(const py::list& objects, const py::list& dicts, py::list held) {
    const auto hold = [&](py::handle object) {
      held.append(object);
      return object.ptr();
    };
    for (const py::handle object : objects) classes_.emplace_back(hold(object), hold(py::type::of(object)));
    for (const py::handle dict : dicts) {
      dicts_.emplace_back(hold(dict), py::len(dict));
      for (const auto& [key, value] : dict.cast<py::dict>()) {
        values_.push_back(hold(value));
        if (THPVariable_Check(value.ptr())) tensors_.emplace_back(value.ptr(), Place::of(value.ptr()));
      }
    }
  }

  bool is_current() const {
    for (const auto& [object, kind] : classes_) {
      if (Py_TYPE(object) != reinterpret_cast<PyTypeObject*>(kind)) return false;
    }
    for (const auto& [dict, size] : dicts_) {
      if (PyDict_GET_SIZE(dict) != size) return false;
    }
    auto expected = values_.begin();
    for (const auto& [dict, size] : dicts_) {
      PyObject* value = nullptr;
      for (Py_ssize_t position = 0, count = 0; count < size; ++count, ++expected) {
        if (PyDict_Next(dict, &position, nullptr, &value) == 0 || value != *expected) return false;
      }
    }
    return std::ranges::all_of(tensors_, [](const auto& each) { return Place::of(each.first) == each.second; });
  }

 private:
  // What assigning to a parameter's `data` changes.
  struct Place {
    const void* storage;
    int64_t offset, count, stride;
    at::ScalarType type;

    static Place of(PyObject* tensor) {
      const at::Tensor& x = THPVariable_Unpack(tensor);
      return {x.has_storage() ? x.storage().unsafeGetStorageImpl() : nullptr, x.storage_offset(), x.numel(),
              x.dim() > 0 ? x.stride(0) : 0, x.scalar_type()};
    }
    bool operator==(const Place&) const = default;
  };

  std::vector<std::pair<PyObject*, PyObject*>> classes_;
  std::vector<std::pair<PyObject*, Py_ssize_t>> dicts_;
  std::vector<PyObject*> values_;
  std::vector<std::pair<PyObject*, Place>> tensors_;
};

}  // namespace flashcomm::python
