#include "compute/packed_matmul.h"

#include <ATen/Parallel.h>

#include "compute/cpu.h"

namespace flashcomm::cpu {

void check_runs_packed(const at::Tensor& weight) {
  TORCH_CHECK_VALUE(weight.is_cpu(), "a weight that was packed for the CPU cannot run on ", weight.device(),
                    "; load the model in a group of that device");
}

packed::Weight packed_of(const at::Tensor& weight) {
  check_runs_packed(weight);
  return {weight.const_data_ptr(), weight.is_contiguous() ? weight.numel() : 0, weight.size(0)};
}

void packed_matmul(const kernels::Matmul& args, const packed::Weight& weight, int64_t first) {
  using kernels::kStripRows;
  TORCH_CHECK_VALUE(args.k == weight.cols(), "x has ", args.k, " features, but its packed weight takes ",
                    weight.cols());
  const kernels::PackedKernels& best = kernels::available_packed().front();
  const int64_t height = even_piece(args.m, kernels::kPackedRows), blocks = weight.blocks();
  // Below this many blocks, waking a second thread costs more than it saves.
  const auto grain = [&](int64_t rows) { return ceil_div(int64_t{1} << 12, std::max<int64_t>(rows * blocks, 1)); };
  auto* x = static_cast<kernels::InputBlock*>(scratch(height * blocks * int64_t{sizeof(kernels::InputBlock)}));
  for (int64_t row = 0; row < args.m; row += height) {
    const int64_t rows = std::min(height, args.m - row);
    at::parallel_for(0, rows, grain(4), [&](int64_t begin, int64_t end) {
      best.quantize({args.x.from(row + begin, 0), weight.order(), x + begin, rows, end - begin, args.k, blocks});
    });
    at::parallel_for(0, ceil_div(args.n, kStripRows), grain(rows * kStripRows), [&](int64_t begin, int64_t end) {
      for (int64_t col = begin * kStripRows, stop = std::min(end * kStripRows, args.n), count = 0; col < stop;
           col += count) {
        const packed::Weight::Strips run = weight.strips_of(first + col);
        const int64_t in_run = first + col - run.first_row;
        count = std::min(stop - col, run.rows - in_run);
        const void* bias =
            args.bias != nullptr ? kernels::Input{args.bias, 0, args.out.dtype}.from(0, col).data : nullptr;
        best.matmul({x, run.encoding, run.data, run.bytes, weight.opens_group(), blocks, in_run, bias,
                     args.out.from(row, col), rows, count});
      }
    });
  }
}

}  // namespace flashcomm::cpu
