// The conditions are those of op-plugin's torch_npu-npu_dynamic_quant.md and torch_npu-npu_quant_matmul.md.
#include "comm/backends/ascend/int8.h"

#include "comm/backends/ascend/torch_npu.h"

namespace flashcomm::ascend {
namespace {

constexpr int64_t kMaxRowLength = 65535;

}  // namespace

bool takes_quantize(const at::Tensor& x) {
  return serves<table::kDynamicQuant>(x);
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x) {
  const std::vector<c10::IValue> results = call(table::kDynamicQuant.op, {{"input", x.contiguous()}});
  return {results[0].toTensor(), results[1].toTensor()};
}

bool takes_int8_mm(const Operands& operands) {
  const at::Tensor& w = operands.w;
  return serves<table::kQuantMatmul>(w, operands.out_type()) && has_plain_strides(w) && w.size(0) > 0 &&
         w.size(0) <= kMaxRowLength && (w.size(1) <= kMaxRowLength || !w.is_contiguous());
}

at::Tensor int8_mm(const Operands& operands) {
  return call(table::kQuantMatmul.op, {{"x1", operands.x.contiguous()},
                                       {"x2", operands.w},
                                       {"scale", operands.w_scale},
                                       {"pertoken_scale", operands.x_scale},
                                       {"output_dtype", operands.out_type()}})
      .front()
      .toTensor();
}

}  // namespace flashcomm::ascend
