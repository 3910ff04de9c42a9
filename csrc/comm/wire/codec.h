// The form in which partial results travel, and their sum.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/call.h"
#include "common/rows.h"

namespace flashcomm::wire {

// A row may be cut at multiples of this many columns, at no cost in bytes.
int64_t column_unit(Wire wire);
// The bytes in which a row of `cols` values travels on the int8 wire.
int64_t int8_row_bytes(int64_t cols, at::Device device);

// A contiguous matrix as it travels: a contiguous matrix of as many rows.
at::Tensor encode(Wire wire, const at::Tensor& matrix);

// Adds up, in fp32, the first rows of the encoded matrices in `parts`, which is contiguous and [count, rows, width].
// Writes that, plus those columns of `bias` if it is defined, to a tile of the matrix `out`.
// The exact wire is summed here only on the CPU: an accelerator's collectives sum it themselves.
void sum(Wire wire, const at::Tensor& parts, const at::Tensor& bias, const at::Tensor& out, const Tile& tile);

}  // namespace flashcomm::wire
