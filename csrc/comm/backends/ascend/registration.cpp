// Plugs Ascend's back end and kernels into the rest of the library.
#include "api/bindings.h"
#include "comm/backends/ascend/ascend_backend.h"
#include "comm/backends/ascend/int8.h"
#include "comm/backends/ascend/layer_kernels.h"
#include "comm/backends/ascend/torch_npu.h"
#include "comm/backends/ascend/weight_quant.h"
#include "comm/backends/vendor.h"
#include "compute/device_kernels.h"

namespace flashcomm::ascend {
namespace {

constexpr Vendor kVendor{
    .device_type = at::kPrivateUse1,
    .reason = "the tensors are on an NPU, in an HCCL group",
    .owns = [](c10d::Backend& backend) { return as_hccl(backend) != nullptr; },
    .check_ready_for_set_up = AscendBackend::check_not_capturing,
    .chip_name = soc_name,
    .make_backend = [](const Transport& transport, at::Device device) -> std::unique_ptr<Backend> {
      return std::make_unique<AscendBackend>(transport, device);
    },
};

constexpr DeviceKernels kKernels{
    .takes_quantize = takes_quantize,
    .quantize = quantize,
    .takes_int8_mm = takes_int8_mm,
    .int8_mm = int8_mm,
    .quantize_statically = quantize_statically,
    .norm = fused_norm,
    .rotate = fused_rotate,
    .swiglu = fused_swiglu,
    .experts = grouped_experts,
    .grouped_mm = sorted_grouped_mm,
    .weight_quant_mm = weight_quant_mm,
};

[[maybe_unused]] const bool kRegistered = [] {
  vendors().push_back(&kVendor);
  device_kernels(kVendor.device_type) = &kKernels;
  return true;
}();

}  // namespace
}  // namespace flashcomm::ascend

const char* flashcomm::bindings::ascend_generation(const std::string& soc_name) {
  constexpr std::array kNames = {"A2", "A3", "A5", "no fused ops"};
  return kNames.at(static_cast<size_t>(ascend::chip_named(soc_name)));
}
