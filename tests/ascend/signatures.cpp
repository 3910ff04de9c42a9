// Compiles only if our declarations of torch_npu's functions agree with the headers in its wheel.
#include <string>  // GetCANNInfo.h needs it first

#include <torch_npu/csrc/core/npu/GetCANNInfo.h>
#include <torch_npu/csrc/core/npu/NPUGraphsUtils.h>

#include <torch_npu/csrc/distributed/ProcessGroupHCCL.hpp>
#include <type_traits>

#include "comm/backends/ascend/symbols.h"

using c10d_npu::ProcessGroupHCCL;

template <typename Result, typename Class, typename... Arguments>
auto as_free_function(Result (Class::*)(Arguments...)) -> Result (*)(Class*, Arguments...);

static_assert(std::is_same_v<decltype(as_free_function(&ProcessGroupHCCL::getHcclCommName)),
                             flashcomm::ascend::GetHcclCommName<ProcessGroupHCCL>*>);
static_assert(std::is_same_v<decltype(GetCANNVersion), flashcomm::ascend::GetCannVersion>);
static_assert(std::is_same_v<std::underlying_type_t<decltype(c10_npu::currentStreamCaptureStatusMayInitCtx())>, int>);
static_assert(static_cast<int>(c10_npu::CaptureStatus::None) == 0);

using OurOptions = flashcomm::ascend::HcclOptions;
using TheirSetting = decltype(ProcessGroupHCCL::Options::hccl_config)::mapped_type;
static_assert(offsetof(ProcessGroupHCCL::Options, hccl_config) == offsetof(OurOptions, hccl_config));
static_assert(sizeof(TheirSetting) == sizeof(decltype(OurOptions::hccl_config)::mapped_type));
static_assert(std::is_same_v<std::variant_alternative_t<0, TheirSetting>, uint32_t>);

#ifdef ACL_RT_DEVS_TOPOLOGY_HCCS  // older wheels carry only the part of ACL that they call
static_assert(std::is_same_v<decltype(aclrtGetDevicesTopo), flashcomm::ascend::GetDevicesTopo>);
static_assert(ACL_RT_DEVS_TOPOLOGY_HCCS == flashcomm::ascend::kHccsLink);
#endif

// Puts the functions' mangled names into the object file.
std::string use_each(ProcessGroupHCCL& group) {
  c10_npu::currentStreamCaptureStatusMayInitCtx();
  group.getOptions();
  return group.getHcclCommName(0, true) + GetCANNVersion("CANN");
}
