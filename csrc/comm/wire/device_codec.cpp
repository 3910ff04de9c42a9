#include "comm/wire/device_codec.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/where.h>

#include <limits>

#include "compute/local_mm.h"

namespace flashcomm::wire {
namespace {

using kernels::kWireBlock;
using kernels::kWireGroup;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The Hadamard matrix of ones and minus ones, as the Kronecker square of a small one. It is made anew, with no copy
// from the host, because a tensor that was made during a graph capture cannot be kept.
at::Tensor hadamard(at::Device device) {
  const auto kron = [](const at::Tensor& a, const at::Tensor& b) {
    const int64_t m = a.size(0), n = b.size(0);
    return (a.view({m, 1, m, 1}) * b.view({1, n, 1, n})).view({m * n, m * n});
  };
  const at::Tensor two = (5 - 2 * at::arange(4, at::device(device).dtype(at::kFloat))).clamp(-1, 1).view({2, 2});
  const at::Tensor eight = kron(kron(two, two), two);
  return kron(eight, eight);
}

}  // namespace

at::Tensor encode_on_device(const at::Tensor& matrix) {
  const int64_t missing = -matrix.size(1) & (kWireBlock - 1);
  const at::Tensor blocks = at::constant_pad_nd(matrix, {0, missing}).to(at::kFloat).view({-1, kWireBlock});
  const at::Tensor special = (blocks.abs() < kInfinity).logical_not(), unrotated = special.any(1, /*keepdim=*/true);
  const at::Tensor finite = blocks.masked_fill(special, 0);
  const at::Tensor values = at::where(unrotated, finite, at::mm(finite / kWireBlock, hadamard(matrix.device())));

  // The vendors' quantisers take 16 bits, whose rounding is small beside that to 8.
  const auto [quantized, scales] = quantize(values.to(at::kBFloat16).view({-1, kWireGroup}));
  const at::Tensor codes = quantized.view({-1, kWireBlock}), scale = scales.view({-1, 2});
  const at::Tensor escaped = codes.clamp(-126, 126)
                                 .masked_fill_(blocks == 0, 0)  // a quantiser may give a group of zeros any codes
                                 .masked_fill_(special, -128)
                                 .masked_fill_(blocks == kInfinity, 127)
                                 .masked_fill_(blocks == -kInfinity, -127);
  const at::Tensor marked = at::where(unrotated, -scale - std::numeric_limits<float>::min(), scale);
  return at::cat({at::where(unrotated, escaped, codes), marked.view(at::kChar)}, 1).view({matrix.size(0), -1});
}

void sum_on_device(const at::Tensor& parts, const at::Tensor& bias, const at::Tensor& out, const Tile& tile) {
  const at::Tensor blocks = parts.narrow(1, 0, tile.rows).reshape({parts.size(0), -1, kDeviceBlockBytes});
  const at::Tensor codes = blocks.slice(2, 0, kWireBlock).to(at::kFloat).reshape({parts.size(0), -1, 2, kWireGroup});
  const at::Tensor scales =
      blocks.slice(2, kWireBlock).clone(at::MemoryFormat::Contiguous).view(at::kFloat).unsqueeze(3);
  const at::Tensor unrotated = scales < 0, values = codes * scales.abs();
  const at::Tensor plain = values.masked_fill(codes == 127, kInfinity)
                               .masked_fill_(codes == -127, -kInfinity)
                               .masked_fill_(codes == -128, std::numeric_limits<float>::quiet_NaN())
                               .masked_fill_(unrotated.logical_not(), 0);
  const at::Tensor rotated = values.masked_fill(unrotated, 0).sum(0).view({-1, kWireBlock});
  const at::Tensor padded = at::mm(rotated, hadamard(parts.device())) + plain.sum(0).view({-1, kWireBlock});
  const at::Tensor total = padded.view({tile.rows, -1}).narrow(1, 0, tile.cols);
  out.narrow(0, tile.row, tile.rows)
      .narrow(1, tile.col, tile.cols)
      .copy_(bias.defined() ? total + bias.narrow(0, tile.col, tile.cols) : total);
}

}  // namespace flashcomm::wire
