// The bridge from CPU tensors to the kernels. All of it uses as many threads as torch.set_num_threads allows.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/rows.h"
#include "compute/operands.h"
#include "kernels/kernels.h"

namespace flashcomm::cpu {

Dtype dtype_of(const at::Tensor& tensor);

// at::empty without the trip through the dispatcher, and from the block cache or this thread's Recycler.
at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type);

// A kernel's scratch, aligned to 64. It is this thread's until it next asks for one.
void* scratch(int64_t bytes);

// as_strided without the trip through the dispatcher, which costs microseconds when a matmul has emptied the caches.
// Autograd does not know the result for a view.
at::Tensor alias(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides);

// `matrix` is 2-D with adjacent columns.
kernels::Input input_of(const at::Tensor& matrix);
kernels::Output output_of(const at::Tensor& matrix);
// `tensor` itself if its last dimension is contiguous, and otherwise a copy in which it is.
at::Tensor with_dense_rows(const at::Tensor& tensor);
// The address of element `index`, or null for an undefined vector.
const void* element_of(const at::Tensor& vector, int64_t index = 0);

void sum(const kernels::Sum& args);
void sum_and_norm(const kernels::Sum& args, const kernels::AddNorm& norm);
void copy(void* to, const void* from, int64_t bytes);

// Writes one tile of x @ w + bias to `out`, which is fp32 or of the operands' out_type().
void matmul(const Operands& operands, const Tile& tile, kernels::Output out);

// The same of a weight that lies as in an nn.Linear, for all rows and columns.
void matmul(const kernels::Matmul& args);

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x);
void quantize(const kernels::Quantize& args);

// activation(gate) * up, where each row of the contiguous matrix x is gates and then ups.
at::Tensor gate(const at::Tensor& x, kernels::Activation activation);
void gate(const kernels::Gate& args);

// Over the last dimension of x, which the weight matches in size and type.
at::Tensor rms_norm(const at::Tensor& x, const Norm& norm);
// The same of x + norm.residual, which have one shape, and that sum.
Results add_rms_norm(const at::Tensor& x, const Norm& norm);

}  // namespace flashcomm::cpu
