#pragma once

#include <optional>
#include <string>

#include "calls.h"
#include "tensor.h"

namespace stand_in {

// x @ w as torch.matmul defines it, summed in fp32.
Values multiply(const Tensor& x, const Tensor& w);

Details describe_matmul(const Tensor& x, const Tensor& w, bool has_bias, const std::optional<std::string>& group = {},
                        const std::optional<std::string>& comm_mode = {});

}  // namespace stand_in
