#include "decoder/delta.h"

#include <ATen/Parallel.h>

namespace flashcomm::decoder {

DeltaPass::DeltaPass(const GatedDelta& heads, const LayerInputs& inputs, const Positions& all)
    : heads_(heads), is_real_(inputs.mask), conv_state_(inputs.conv_state), state_(inputs.state) {
  const auto prepare = [&](at::Tensor& state, at::IntArrayRef sizes, at::ScalarType type) {
    if (inputs.memory == Memory::kNone) state = cpu::empty(sizes, type).zero_();
    TORCH_CHECK_VALUE(state.is_cpu() && state.is_contiguous() && state.sizes() == sizes && state.scalar_type() == type,
                      "the cache holds a state of ", state.sizes(), " of ", state.scalar_type(),
                      ", which cannot be continued by one of ", sizes, " of ", type);
  };
  prepare(conv_state_, {all.batch, heads.conv.size(0), heads.conv.size(2)}, heads.conv.scalar_type());
  prepare(state_, {all.batch, heads.a_log.numel(), heads.key_width, heads.norm.weight.numel()}, at::kFloat);
  TORCH_CHECK_VALUE(!is_real_.defined() || (is_real_.is_cpu() && is_real_.sizes().equals({all.batch, all.end})),
                    "there are ", all.batch, " x ", all.end, " tokens, which does not fit a padding mask of ",
                    is_real_.sizes());
}

at::Tensor DeltaPass::mix(const at::Tensor& projected, const Positions& part) const {
  const int64_t key_heads = heads_.key_heads, key_width = heads_.key_width, taps = heads_.conv.size(2);
  const int64_t heads = state_.size(1), width = state_.size(3), served = heads / key_heads,
                channels = heads_.conv.size(0);
  at::Tensor out = cpu::empty({part.rows(), heads * width}, projected.scalar_type());
  at::parallel_for(0, part.batch * key_heads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sequence = task / key_heads, key_head = task % key_heads, head = key_head * served;
      const int64_t row = sequence * part.length(), beta = channels + heads * width + head;
      const kernels::GatedDelta args{
          .in = cpu::input_of(projected).from(row, 0),
          .columns = {.query = key_head * key_width,
                      .key = (key_heads + key_head) * key_width,
                      .value = 2 * key_heads * key_width + head * width,
                      .z = channels + head * width,
                      .beta = beta,
                      .decay = beta + heads},
          .is_real =
              is_real_.defined() ? is_real_.const_data_ptr<bool>() + sequence * is_real_.size(1) + part.begin : nullptr,
          .conv_weight = heads_.conv.const_data_ptr(),
          .conv_state = const_cast<void*>(cpu::element_of(conv_state_, sequence * channels * taps)),
          .a_log = cpu::element_of(heads_.a_log, head),
          .dt_bias = cpu::element_of(heads_.dt_bias, head),
          .norm_weight = heads_.norm.weight.const_data_ptr(),
          .state = state_.mutable_data_ptr<float>() + (sequence * heads + head) * key_width * width,
          .out = cpu::output_of(out).from(row, head * width),
          .tokens = part.length(),
          .heads = served,
          .key_width = key_width,
          .value_width = width,
          .taps = taps,
          .epsilon = static_cast<float>(heads_.norm.eps)};
      kernels::best().gated_delta(args, cpu::scratch(kernels::delta_scratch_bytes(args)));
    }
  });
  // A rank that has no head of its own runs one all the same, to keep its cache in step.
  return heads_.out.in_features == 0 ? cpu::empty({part.rows(), 0}, out.scalar_type()) : out;
}

}  // namespace flashcomm::decoder
