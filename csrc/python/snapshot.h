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
      dicts_.push_back(
          {hold(dict), std::ssize(values_), static_cast<Py_ssize_t>(py::len(dict)), version_of(dict.ptr())});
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
    return std::ranges::all_of(dicts_, [&](const Dict& dict) { return is_unchanged(dict); }) &&
           std::ranges::all_of(tensors_, [](const auto& each) { return Place::of(each.first) == each.second; });
  }

 private:
  struct Dict {
    PyObject* object;
    Py_ssize_t first, size;  // of its values
    uint64_t version;
  };

  // Before Python 3.12, a dict's version changes with every write to it. Later there is none, and this is zero.
  static uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
    return 0;
#endif
  }

  bool is_unchanged(const Dict& dict) const {
    if (PyDict_GET_SIZE(dict.object) != dict.size) return false;
    if (dict.version != 0 && version_of(dict.object) == dict.version) return true;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0, index = 0; index < dict.size; ++index) {
      if (PyDict_Next(dict.object, &position, nullptr, &value) == 0 || value != values_[dict.first + index])
        return false;
    }
    return true;
  }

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
  std::vector<Dict> dicts_;
  std::vector<PyObject*> values_;
  std::vector<std::pair<PyObject*, Place>> tensors_;
};

}  // namespace flashcomm::python
