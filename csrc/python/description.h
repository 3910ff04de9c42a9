// Reads the classes of flashcomm.hf.native.description into those of decoder/description.h.
#pragma once

#include "decoder/description.h"
#include "python/tensors.h"

namespace flashcomm::python {

struct Fields {
  py::object object;

  Fields operator[](const char* name) const { return {object.attr(name)}; }
  bool is(const char* kind) const { return py::type::of(object).attr("__name__").cast<std::string>() == kind; }

  template <typename T>
  T as() const {
    return object.cast<T>();
  }
  at::Tensor tensor() const { return object.is_none() ? at::Tensor() : tensor_of(object).detach(); }
  std::optional<at::Tensor> optional_tensor() const {
    return object.is_none() ? std::nullopt : std::optional(tensor());
  }
  std::vector<int64_t> sizes() const {
    std::vector<int64_t> sizes;
    for (const py::handle size : object) sizes.push_back(size.cast<int64_t>());
    return sizes;
  }
};

inline decoder::RmsNorm read_norm(const Fields& norm) {
  if (norm.object.is_none()) return {};
  return {norm["weight"].tensor(), norm["eps"].as<double>(), norm["offset"].as<double>(), norm["bias"].tensor()};
}

inline Linear read_linear(const Fields& linear) {
  return {linear["weight"].tensor().t(),
          linear["in_features"].as<int64_t>(),
          linear["bias"].optional_tensor(),
          linear["scale"].optional_tensor(),
          {linear["input_scale"].tensor(), linear["input_offset"].tensor()},
          linear["shard_sizes"].sizes(),
          linear["fusion"].as<std::string>(),
          linear["comm_mode"].as<std::string>(),
          linear["wire"].as<std::string>()};
}

inline Experts read_experts(const Fields& experts) {
  return {experts["gate_up"].tensor(), experts["gate_up_scale"].tensor(), experts["down"].tensor(),
          experts["down_scale"].tensor(), experts["first"].as<int64_t>()};
}

inline decltype(decoder::Block::body) read_body(const Fields& body) {
  if (body.object.is_none()) return decoder::Foreign{};
  if (body.is("Mixture")) {
    return decoder::Mixture{
        body["router"].tensor(),
        body["top_k"].as<int64_t>(),
        body["normalizes"].as<bool>(),
        read_experts(body["experts"]),
        body["shared"].object.is_none() ? std::nullopt : std::optional(read_experts(body["shared"])),
        body["shared_gate"].tensor(),
        body["wire"].as<std::string>()};
  }
  const Linear in = read_linear(body["into"]), out = read_linear(body["out"]);
  if (body.is("GatedMlp")) {
    using enum kernels::Activation;
    return decoder::GatedMlp{in, out, body["activation"].as<std::string>() == "silu" ? kSilu : kGeluTanh};
  }
  if (body.is("GatedDelta")) {
    return decoder::GatedDelta{in,
                               out,
                               body["conv"].tensor(),
                               body["a_log"].tensor(),
                               body["dt_bias"].tensor(),
                               read_norm(body["norm"]),
                               body["key_heads"].as<int64_t>(),
                               body["key_width"].as<int64_t>()};
  }
  return decoder::Attention{in,
                            out,
                            body["width"].as<int64_t>(),
                            body["first_query"].as<int64_t>(),
                            body["served"].sizes(),
                            body["gated"].as<bool>(),
                            read_norm(body["query_norm"]),
                            read_norm(body["key_norm"]),
                            body["scale"].as<double>(),
                            body["soft_cap"].as<double>()};
}

inline decoder::Block read_block(const Fields& block) {
  return {read_norm(block["before"]), read_body(block["body"]), read_norm(block["after"]),
          block["multiplier"].as<double>()};
}

inline std::optional<decoder::Layer> read_layer(const Fields& layer) {
  if (layer.object.is_none()) return {};
  return decoder::Layer{read_block(layer["mixer"]), read_block(layer["feed_forward"])};
}

}  // namespace flashcomm::python
