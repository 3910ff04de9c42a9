// The decoder as a Python class, over caches that Python owns. This is on the hot path.
#include "decoder/decoder.h"

#include <ATen/EmptyTensor.h>

#include "decoder/kv_cache.h"
#include "python/description.h"
#include "python/snapshot.h"

namespace flashcomm::python {
namespace {

using decoder::Memory;

// The fields of flashcomm.hf.native.caches.Inputs.
enum Field : Py_ssize_t { kMemory, kMask, kCos, kSin, kHolder, kWindow, kKeep, kConvState, kState, kSequences };

py::handle field(py::handle inputs, Field index) {
  return PyTuple_GET_ITEM(inputs.ptr(), index);
}

class PythonHost final : public decoder::Host {
 public:
  explicit PythonHost(py::handle host) : host_(host) {}

  at::Tensor call_block(int64_t layer, bool is_mixer, const at::Tensor& normed) override {
    const py::gil_scoped_acquire gil;
    return tensor_of(host_.attr("call_block")(layer, is_mixer, object_of(normed)));
  }

  decoder::KeysValues update_cache(int64_t layer, const decoder::KeysValues& fresh) override {
    const py::gil_scoped_acquire gil;
    const py::tuple seen = host_.attr("update_cache")(layer, object_of(fresh.keys), object_of(fresh.values));
    return {tensor_of(seen[0]), tensor_of(seen[1])};
  }

 private:
  py::handle host_;
};

// Whether only `tensors` hold a storage. Its Python object, if it was ever asked for, may be left as one more holder.
bool is_held_only_by(size_t tensors, const py::object& object) {
  const at::Storage& storage = tensor_of(object).storage();
  if (storage.use_count() != tensors + 1) return storage.use_count() == tensors;
  static const auto unused = [] {
    const py::object tensor = object_of(at::Tensor(at::detail::empty_cpu({1}, at::kFloat)));
    return tensor.attr("untyped_storage")().ref_count();
  }();
  const py::object own = object.attr("untyped_storage")();
  return own.ref_count() == unused && storage.use_count() == tensors + 1;
}

// Whether nothing but one attribute, and our `object`, can reach a tensor's memory. transformers makes new keys at
// every step, so only then can nobody tell that we write in place. A crop leaves a view, which holds the old tensor.
bool is_unshared(const py::object& object) {
  const at::Tensor& tensor = tensor_of(object);
  if (object.ref_count() != 2 || tensor.use_count() != 1) return false;
  if (!tensor.is_view()) return is_held_only_by(1, object);
  // Whether C++ counts among the holders of a tensor's object depends on torch's release.
  static const auto held_by_cpp = object_of(at::Tensor(at::detail::empty_cpu({0}, at::kFloat))).ref_count();
  const py::object base = object.attr("_base");
  return is_held_only_by(2, object) && base.ref_count() <= held_by_cpp && tensor_of(base).use_count() <= 2;
}

// A cache layer's keys or values, moved if they must be, so that the decoder can write `tokens` more.
at::Tensor claim(py::handle holder, const py::str& name, int64_t tokens, int64_t window) {
  const py::object object = holder.attr(name);
  const at::Tensor& past = tensor_of(object);
  const bool stays = is_unshared(object) && decoder::make_room(past, tokens);
  if (stays && !past.is_view()) return past;
  at::Tensor own = stays ? past.tensor_data() : decoder::with_room(past, tokens, window);
  holder.attr(name) = object_of(own);
  return own;
}

class PythonDecoder {
 public:
  PythonDecoder(const py::list& layers, py::object last_norm, std::string group)
      : decoder_(read_layers(layers), read_norm({std::move(last_norm)}), std::move(group)) {}

  py::object norm(py::handle hidden) const { return object_of(decoder_.norm(tensor_of(hidden))); }

  py::object run(py::handle hidden, int64_t first, const py::list& given, const decoder::Schedule& schedule,
                 py::handle host) {
    const at::Tensor x = tensor_of(hidden);
    c10::SmallVector<decoder::LayerInputs, 96> inputs;
    for (const py::handle each : given) inputs.push_back(read_inputs(each, first + std::ssize(inputs), x, schedule));
    at::Tensor out;
    {
      PythonHost caller(host);
      const py::gil_scoped_release unlocked;
      out = decoder_.run(x, first, {inputs.data(), inputs.size()}, schedule, caller);
    }
    // Only now, so that an error leaves the slots as long as they were.
    for (size_t i = 0; i < inputs.size(); ++i) advance(inputs[i], given[i], schedule.length);
    return object_of(out);
  }

 private:
  static void advance(const decoder::LayerInputs& inputs, py::handle given, int64_t tokens) {
    for (Py_ssize_t i = 0; i < std::ssize(inputs.sequences); ++i) {
      advance(inputs.sequences[i], PyTuple_GET_ITEM(field(given, kSequences).ptr(), i), tokens);
    }
    if (inputs.memory != Memory::kSlots || !inputs.slots.keys.defined()) return;
    const auto keep = field(given, kKeep).cast<int64_t>();
    decoder::advance(inputs.slots.keys, tokens, keep);
    decoder::advance(inputs.slots.values, tokens, keep);
  }

  static std::vector<std::optional<decoder::Layer>> read_layers(const py::list& layers) {
    std::vector<std::optional<decoder::Layer>> read;
    for (const py::handle layer : layers) read.push_back(read_layer({py::reinterpret_borrow<py::object>(layer)}));
    return read;
  }

  decoder::LayerInputs read_inputs(py::handle given, int64_t layer, const at::Tensor& x,
                                   const decoder::Schedule& schedule) const {
    if (!PyTuple_Check(given.ptr()) || PyTuple_GET_SIZE(given.ptr()) != kSequences + 1)
      throw py::type_error("expected Inputs");
    const at::Tensor& mask = tensor_of(field(given, kMask));
    decoder::LayerInputs inputs{
        .memory = static_cast<Memory>(field(given, kMemory).cast<int>()),
        .mask = mask.defined() && mask.is_cpu() && mask.stride(-1) != 1 ? mask.contiguous() : mask,
        .cos = tensor_of(field(given, kCos)),
        .sin = tensor_of(field(given, kSin)),
        .slots = {},
        .window = field(given, kWindow).cast<int64_t>(),
        .conv_state = tensor_of(field(given, kConvState)),
        .state = tensor_of(field(given, kState))};
    for (const py::handle each : field(given, kSequences).cast<py::tuple>()) {
      inputs.sequences.push_back(read_inputs(each, layer, x, {.batch = 1, .length = 1}));
      TORCH_CHECK(inputs.sequences.back().memory == Memory::kSlots, "sequences that share a step must all have slots");
    }
    TORCH_CHECK(inputs.sequences.empty() || (std::ssize(inputs.sequences) == schedule.batch && schedule.length == 1),
                "sequences that share a step must have one token each");
    const py::handle holder = field(given, kHolder);
    if (holder.is_none()) return inputs;
    if (holds_slots(holder, std::get<decoder::Attention>(decoder_.layer(layer).mixer.body), x, schedule.batch)) {
      inputs.slots = {claim(holder, keys_, schedule.length, inputs.window),
                      claim(holder, values_, schedule.length, inputs.window)};
    } else {
      inputs.memory = Memory::kHost;
    }
    return inputs;
  }

  // False for what transformers would convert as it appends.
  bool holds_slots(py::handle holder, const decoder::Attention& heads, const at::Tensor& x, int64_t batch) const {
    const py::object keys = holder.attr(keys_), values = holder.attr(values_);
    for (const at::Tensor* past : {&tensor_of(keys), &tensor_of(values)}) {
      if (!past->is_cpu() || past->dim() != 4 || past->scalar_type() != x.scalar_type()) return false;
      TORCH_CHECK_VALUE(past->sizes().equals({batch, heads.kv_heads(), tensor_of(keys).size(2), heads.width}),
                        "the cache holds ", past->sizes(), ", which cannot be continued by ", batch, " sequences with ",
                        heads.kv_heads(), " heads of ", heads.width);
    }
    return true;
  }

  static py::str interned(const char* name) { return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name)); }

  decoder::Decoder decoder_;
  const py::str keys_ = interned("keys"), values_ = interned("values");
};

}  // namespace

void bind_decoder(py::module_& module) {
  py::class_<PythonDecoder>(module, "Decoder", py::module_local())
      .def(py::init<const py::list&, py::object, std::string>())
      .def("norm", &PythonDecoder::norm)
      .def("run", [](PythonDecoder& self, py::handle x, int64_t first, const py::list& inputs, py::handle host,
                     int64_t batch, int64_t length, int64_t fc1_tokens, int64_t fc1_align, int64_t parts) {
        return self.run(x, first, inputs, {batch, length, fc1_tokens, fc1_align, parts}, host);
      });
  py::class_<Snapshot>(module, "Snapshot", py::module_local())
      .def(py::init<const py::list&, const py::list&, py::list>())
      .def("is_current", &Snapshot::is_current);
}

}  // namespace flashcomm::python
