// The private ops that write packed weights, read them back, and multiply them in an accelerator's form.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cstring>

#include "compute/cpu.h"
#include "compute/device_kernels.h"
#include "compute/packed_matmul.h"
#include "weights/sources.h"

namespace flashcomm {
namespace {

using at::Tensor;
using kernels::kBlockWidth;

template <typename T>
std::span<const T> values_of(const Tensor& vector) {
  TORCH_CHECK_VALUE(vector.is_cpu() && vector.is_contiguous(), "a packed weight is made from contiguous CPU tensors");
  return {vector.const_data_ptr<T>(), static_cast<size_t>(vector.numel())};
}

// What a weight starts with, and its size in bytes.
std::tuple<Tensor, int64_t> lay_out_packed(const std::vector<std::string>& encodings, at::IntArrayRef rows,
                                           int64_t cols, const Tensor& groups, const Tensor& order) {
  std::vector<packed::Run> runs;
  runs.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    runs.push_back({packed::encoding_named(encodings.at(i)), static_cast<int32_t>(rows[i])});
  }
  const packed::Layout layout = packed::lay_out(runs, cols, values_of<int64_t>(groups), values_of<int32_t>(order));
  const Tensor header = at::empty({std::ssize(layout.header)}, groups.options().dtype(at::kByte));
  std::ranges::copy(layout.header, header.mutable_data_ptr<uint8_t>());
  return {header, layout.bytes};
}

// Writes rows of one run, from `first` on, as block_of(row, block) gives them.
template <typename BlockOf>
void write_rows(const packed::Weight& weight, int64_t first, int64_t rows, const BlockOf& block_of) {
  const packed::Weight::Strips run = weight.strips_of(first);
  TORCH_CHECK_VALUE(first + rows <= run.first_row + run.rows, "the rows to pack do not lie in one run");
  at::parallel_for(0, rows, 4 * kernels::kStripRows, [&](int64_t begin, int64_t end) {
    std::vector<packed::Block> blocks(weight.blocks());
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t block = 0; block < weight.blocks(); ++block) blocks[block] = block_of(row, block);
      weight.write_row(first + row, blocks.data());
    }
  });
}

// `stored` is whole rows of a GGUF tensor, and `sources` the place in such a row of each block of the weight.
void pack_gguf(const Tensor& out, int64_t first, const Tensor& stored, const Tensor& sources) {
  const packed::Weight weight = cpu::packed_of(out);
  const packed::GgufType& type = packed::gguf_type(weight.strips_of(first).encoding);
  const uint8_t* bytes = values_of<uint8_t>(stored).data();
  const std::span places = values_of<int64_t>(sources);
  const int64_t width = stored.size(1), shift = type.blocks == 8 ? 3 : 0;
  const auto is_stored = [&](int64_t place) { return place >= 0 && place < width / type.bytes * type.blocks; };
  TORCH_CHECK_VALUE(std::ssize(places) == weight.blocks() && std::ranges::all_of(places, is_stored),
                    "the stored rows lack some of the blocks to pack");
  write_rows(weight, first, stored.size(0), [&](int64_t row, int64_t block) {
    const uint8_t* piece = bytes + row * width + (places[block] >> shift) * type.bytes;
    const packed::Block read = type.read(piece, places[block] & (type.blocks - 1));
    // A float16 with all of its exponent's bits. A factor of one byte has none, and MXFP4's scale would pass 2^120.
    const auto is_finite = [](uint32_t scale) { return (scale & 0x7c00) != 0x7c00; };
    TORCH_CHECK_VALUE(std::ranges::all_of(read.parameters, is_finite) && std::ranges::all_of(read.group, is_finite),
                      "its scales are not all finite");
    return read;
  });
}

// A byte for each place of the blocks; and for each block a scale, of the encoding's type, and a zero point.
void pack_codes(const Tensor& out, int64_t first, const Tensor& codes, const Tensor& scales, const Tensor& zeros) {
  const packed::Weight weight = cpu::packed_of(out);
  const int64_t rows = codes.size(0), blocks = weight.blocks(), width = scales.element_size();
  TORCH_CHECK_VALUE(codes.numel() == rows * blocks * kBlockWidth && scales.sizes().equals({rows, blocks}) &&
                        zeros.sizes() == scales.sizes() &&
                        cpu::dtype_of(scales) == kernels::kEncodings[weight.strips_of(first).encoding].scale,
                    "the codes, scales and zero points do not fit the packed weight");
  const Tensor scale_bytes = scales.flatten().view(at::kByte);
  const uint8_t *code = values_of<uint8_t>(codes).data(), *scale = values_of<uint8_t>(scale_bytes).data();
  const uint8_t* zero = values_of<uint8_t>(zeros).data();
  write_rows(weight, first, rows, [&](int64_t row, int64_t number) {
    const int64_t index = row * blocks + number;
    packed::Block block{.parameters = {0, zero[index]}};
    std::memcpy(block.quads, code + index * kBlockWidth, kBlockWidth);
    std::memcpy(block.parameters, scale + index * width, width);
    return block;
  });
}

// Quantises float32 rows, for an encoding with a zero point and bfloat16 scales.
void pack_floats(const Tensor& out, int64_t first, const Tensor& rows) {
  const packed::Weight weight = cpu::packed_of(out);
  const int64_t cols = weight.cols();
  TORCH_CHECK_VALUE(rows.size(1) == cols && weight.order() == nullptr, "the rows do not fit the packed weight");
  const float* values = values_of<float>(rows).data();
  const int bits = kernels::kEncodings[weight.strips_of(first).encoding].bits;
  write_rows(weight, first, rows.size(0), [&](int64_t row, int64_t block) {
    float padded[kBlockWidth] = {};
    std::copy_n(values + row * cols + block * kBlockWidth, real_rows(cols, block * kBlockWidth, kBlockWidth), padded);
    return packed::quantize_block(padded, bits);
  });
}

// The real values of some rows. A negative number gives zeros.
Tensor unpack_rows(const Tensor& held, const Tensor& rows, int64_t cols, at::ScalarType type) {
  if (held.is_meta()) return at::empty_symint({rows.sym_size(0), cols}, held.options().dtype(type));
  const packed::Weight weight = cpu::packed_of(held);
  TORCH_CHECK_VALUE(weight.cols() == cols, "a packed weight has ", weight.cols(), " columns, not ", cols);
  const std::span numbers = values_of<int32_t>(rows);
  const Tensor out = cpu::empty({rows.size(0), cols}, type);
  at::parallel_for(0, rows.size(0), 16, [&](int64_t begin, int64_t end) {
    auto* values = static_cast<float*>(cpu::scratch(4 * cols));
    for (int64_t row = begin; row < end; ++row) {
      std::fill_n(values, cols, 0.0F);
      if (numbers[row] >= 0) weight.read_row(numbers[row], values);
      kernels::best().sum(
          {.first_part = {values, cols}, .out = cpu::output_of(out).from(row, 0), .rows = 1, .cols = cols});
    }
  });
  return out;
}

// Signed codes for each place of the blocks; for each half of a block, the scale of its codes and what is then added;
// and the column that each place stands for, or -1.
std::tuple<Tensor, Tensor, Tensor, Tensor> unpack_codes(const Tensor& held) {
  const packed::Weight weight = cpu::packed_of(held);
  const int64_t rows = held.size(0), blocks = weight.blocks();
  const auto made = [&](at::IntArrayRef sizes, at::ScalarType type) {
    return at::empty(sizes, held.options().dtype(type));
  };
  const Tensor codes = made({rows, blocks * kBlockWidth}, at::kChar), order = made({blocks * kBlockWidth}, at::kLong);
  const Tensor scales = made({rows, 2 * blocks}, at::kFloat), offsets = made({rows, 2 * blocks}, at::kFloat);
  at::parallel_for(0, rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin, half = 2 * blocks * begin; row < end; ++row) {
      for (const packed::Codes& block : weight.codes_of(row)) {
        std::ranges::copy(block.codes, codes.mutable_data_ptr<int8_t>() + 16 * half);
        for (const float scale : block.scales) {
          scales.mutable_data_ptr<float>()[half] = scale;
          offsets.mutable_data_ptr<float>()[half++] = block.offset - scale * static_cast<float>(block.zero);
        }
      }
    }
  });
  for (int64_t place = 0; place < order.numel(); ++place) {
    const int64_t col = weight.order() != nullptr ? weight.order()[place] : place;
    order.mutable_data_ptr<int64_t>()[place] = col < weight.cols() ? col : -1;
  }
  return {codes, scales, offsets, order};
}

// As DeviceKernels::weight_quant_mm, for x of any type. With four `scales`, each half of a block has its own two.
Tensor checked_weight_quant_mm(const Tensor& x, const Tensor& codes, const Tensor& scales) {
  if (x.is_meta()) return at::empty_symint({x.sym_size(0), codes.sym_size(0)}, x.options());
  if (x.numel() == 0 || codes.numel() == 0) return x.new_zeros({x.size(0), codes.size(0)});
  const c10::DeviceGuard on_device(x.device());
  const auto multiply = [&](const Tensor& rows, int64_t first) {
    const auto product =
        try_kernel(x.device(), &DeviceKernels::weight_quant_mm, rows, codes, scales.narrow(0, first, 2));
    TORCH_CHECK_VALUE(product, x.device(), " has no weight-quantised matmul of ", x.size(1),
                      " input features; these weights were packed for an NPU, which takes up to 65535");
    return product->to(x.scalar_type());
  };
  const Tensor rows = x.to(scales.scalar_type());
  if (scales.size(0) == 2) return multiply(rows, 0);
  const auto without = [&](int64_t half) {
    Tensor other = rows.clone(at::MemoryFormat::Contiguous);
    other.view({rows.size(0), -1, 2, kBlockWidth / 2}).select(2, half).zero_();
    return other;
  };
  return multiply(without(1), 0).add_(multiply(without(0), 2));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def("_lay_out_packed(str[] encodings, int[] rows, int cols, Tensor groups, Tensor order) -> (Tensor, int)",
              lay_out_packed);
  library.def("_pack_gguf(Tensor(a!) out, int first, Tensor stored, Tensor sources) -> ()", pack_gguf);
  library.def("_pack_codes(Tensor(a!) out, int first, Tensor codes, Tensor scales, Tensor zeros) -> ()", pack_codes);
  library.def("_pack_floats(Tensor(a!) out, int first, Tensor rows) -> ()", pack_floats);
  library.def("_unpack_rows(Tensor weight, Tensor rows, int cols, ScalarType dtype) -> Tensor");
  library.impl("_unpack_rows", c10::DispatchKey::CompositeExplicitAutograd, unpack_rows);
  library.impl("_unpack_rows", c10::DispatchKey::Meta, unpack_rows);
  library.def("_unpack_codes(Tensor weight) -> (Tensor, Tensor, Tensor, Tensor)", unpack_codes);
  library.def("_weight_quant_mm(Tensor x, Tensor codes, Tensor scales) -> Tensor");
  library.impl("_weight_quant_mm", c10::DispatchKey::CompositeExplicitAutograd, checked_weight_quant_mm);
  library.impl("_weight_quant_mm", c10::DispatchKey::Meta, checked_weight_quant_mm);
  library.impl("_weight_quant_mm",
               torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace flashcomm
