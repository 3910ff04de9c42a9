#pragma once

#include <optional>
#include <string>

#include "calls.h"
#include "tensor.h"

namespace stand_in {

// x @ w as torch.matmul defines it, summed in fp32, or in int32 where x is int8.
Values multiply(const Tensor& x, const Tensor& w);

// x_scale * w_scale * (x @ w) + bias, with a scale for each row and for each column. An int32 bias is scaled too.
Values scaled_product(const Tensor& x, const Tensor& w, const std::optional<Tensor>& x_scale,
                      const std::optional<Tensor>& w_scale, const std::optional<Tensor>& bias);

// The length of the matrix's last dimension as it lies in memory: K if w is transposed, and otherwise N.
int64_t stored_width(const Tensor& w);

Details describe_matmul(const Tensor& x, const Tensor& w, bool has_bias, const std::optional<std::string>& group = {},
                        const std::optional<std::string>& comm_mode = {});

}  // namespace stand_in
