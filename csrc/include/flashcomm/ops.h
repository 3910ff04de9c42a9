// The ops. All ranks of the group must make the same calls in the same order.
//
// T is the number of tokens, and R = ceil(T / (ranks * align)) * align the rows that each rank holds: rank r has rows
// r * R to (r + 1) * R, and those past T are zero. Only all_reduce_ changes an input, and results alias nothing.
//
// A wrong argument throws c10::ValueError, c10::TypeError or std::invalid_argument. Any other std::exception means that
// the group is broken.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flashcomm/communicator.h"

namespace flashcomm {

// The optional arguments of the matmul ops. An undefined tensor is an absent one.
struct MmOptions {
  at::Tensor bias = {};                          // [N], the whole of it on every rank of a reducing op; added once
  at::Tensor x_scale = {};                       // for int8 x and w: float32, one for each row of x
  at::Tensor w_scale = {};                       // for int8 x and w: float32 [N]
  std::optional<at::ScalarType> out_dtype = {};  // for int8 x and w; bfloat16 by default
  std::vector<int64_t> shard_sizes = {};         // every rank's K, or N in all_gather_mm; give it when they differ
  std::string fusion = "auto";                   // or "on", "off"
  std::string comm_mode = "auto";                // for Ascend: or "aiv", "ai_cpu", "ccu", "none"
  std::string wire = "exact";                    // for a sum: or "int8", which sends about half the bytes, or fewer
};

// The sum over ranks of x [T, K] @ w [K, N], as [T, N]. Pass `weight.t()` for a linear layer's weight.
FLASHCOMM_API at::Tensor mm_all_reduce(const at::Tensor& x, const at::Tensor& w, const Communicator& group,
                                       const MmOptions& options = {});
// This rank's [R, N] of that sum.
FLASHCOMM_API at::Tensor mm_reduce_scatter(const at::Tensor& x, const at::Tensor& w, const Communicator& group,
                                           const MmOptions& options = {}, int64_t align = 1);
// The first T rows of all ranks' x [R, K], times this rank's w [K, N], as [T, N].
FLASHCOMM_API at::Tensor all_gather_mm(const at::Tensor& x, const at::Tensor& w, const Communicator& group,
                                       int64_t num_tokens, const MmOptions& options = {});

// The sum over ranks of x [T, N].
FLASHCOMM_API at::Tensor all_reduce(const at::Tensor& x, const Communicator& group, std::string_view wire = "exact");
// This rank's [R, N] of that sum.
FLASHCOMM_API at::Tensor reduce_scatter(const at::Tensor& x, const Communicator& group, int64_t align = 1,
                                        std::string_view wire = "exact");
// The first T rows of all ranks' x [R, ...], which may have any type.
FLASHCOMM_API at::Tensor all_gather(const at::Tensor& x, const Communicator& group, int64_t num_tokens);

// Replaces x, of any shape, by its sum over ranks. A contiguous x is the fast case.
FLASHCOMM_API void all_reduce_(const at::Tensor& x, const Communicator& group, std::string_view wire = "exact");

struct NormResult {
  at::Tensor normed;    // the RMS norm of each row of `residual`, times the weight
  at::Tensor residual;  // the given residual plus the op's sum
};

// Adds x to `residual`, both [..., N], and norms the result by `weight` [N]. It talks to no other rank.
FLASHCOMM_API NormResult add_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                                      double eps);
// add_rms_norm of all_reduce's result, or of mm_all_reduce's. All ranks must pass equal `residual`, `weight` and `eps`.
FLASHCOMM_API NormResult all_reduce_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                                         const Communicator& group, double eps, std::string_view wire = "exact");
FLASHCOMM_API NormResult mm_all_reduce_norm(const at::Tensor& x, const at::Tensor& w, const at::Tensor& residual,
                                            const at::Tensor& weight, const Communicator& group, double eps,
                                            const MmOptions& options = {});

}  // namespace flashcomm
