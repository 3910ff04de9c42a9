// All that we use of torch_npu and CANN, found at run time: one binary loads with or without them, and needs neither
// to build.
#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "comm/backends/ascend/kernel_table.h"

namespace c10d {
class Backend;
}

namespace flashcomm::ascend {

Platform local_platform();
std::string soc_name();
Location location_of(int device_index);
Links link_between(int device_index, int other_index);

// kUnknown for a tensor that is not on an NPU.
Chip chip_of(const at::Tensor& tensor);
// Whether this torch_npu has the op, and this CANN a kernel of it for this chip.
bool is_installed(const Kernel& kernel);

// Whether the kernel may be called in `type` on the device of `x`.
template <const Kernel& kKernel>
bool serves(const at::Tensor& x, at::ScalarType type) {
  if (chip_of(x) == Chip::kUnknown) return false;
  static const bool installed = is_installed(kKernel);
  return installed && std::ranges::find(kKernel.types, type) != kKernel.types.end();
}

template <const Kernel& kKernel>
bool serves(const at::Tensor& x) {
  return serves<kKernel>(x, x.scalar_type());
}

inline bool is_16_bit(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16;
}

bool is_capturing();
bool is_nz(const at::Tensor& tensor);
// A copy of an NZ matrix, or of its transpose, in the plain format. On an A5, copy_ refuses to make one.
at::Tensor without_nz(const at::Tensor& w);

// Whether a matrix is contiguous, or the transpose of a contiguous one.
inline bool has_plain_strides(const at::Tensor& w) {
  return w.is_contiguous() || (w.stride(0) == 1 && w.stride(1) == w.size(0));
}

// Null unless `backend` is a ProcessGroupHCCL.
void* as_hccl(c10d::Backend& backend);
// The group's own hccl_buffer_size, which overrides HCCL_BUFFSIZE.
std::optional<int64_t> own_buffer_mb(void* hccl);
// The first call for a group creates its communicator on the current device, and so is collective.
std::string hccl_comm_name(void* hccl, int device_index);

// Calls an op such as "npu::npu_mm_all_reduce_base" and returns its results. Arguments go by name, and the rest take
// their defaults, because the schemas grow from release to release. A None is left out.
std::vector<c10::IValue> call(const char* op,
                              std::initializer_list<std::pair<std::string_view, c10::IValue>> arguments);

}  // namespace flashcomm::ascend
