// What we use of libtorch_npu and ACL without their headers. The tests check these against the headers.
#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <unordered_map>
#include <variant>

namespace flashcomm::ascend {

// c10d_npu::ProcessGroupHCCL::getHcclCommName. In the Itanium ABI, `this` is passed as a first argument would be.
template <typename Group>
using GetHcclCommName = std::string(Group* self, int rank, bool create);
constexpr const char* kGetHcclCommName = "_ZN8c10d_npu16ProcessGroupHCCL15getHcclCommNameB5cxx11Eib";
constexpr const char* kProcessGroupHccl = "N8c10d_npu16ProcessGroupHCCLE";

// How ProcessGroupHCCL::Options begins. Releases differ in the variant's middle types, but not in its layout.
struct HcclOptions : c10d::Backend::Options {
  std::unordered_map<std::string, std::variant<uint32_t, std::string>> hccl_config;
};
using GetOptions = c10::intrusive_ptr<c10d::Backend::Options>(void* self);
constexpr const char* kGetOptions = "_ZN8c10d_npu16ProcessGroupHCCL10getOptionsEv";

using GetCannVersion = std::string(const std::string& package);
constexpr const char* kGetCannVersion = "_Z14GetCANNVersionRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

// c10_npu::currentStreamCaptureStatusMayInitCtx, whose result is an enum with 0 for no capture.
using CaptureStatus = int();
constexpr const char* kCaptureStatus = "_ZN7c10_npu36currentStreamCaptureStatusMayInitCtxEv";

using GetDevicesTopo = int(uint32_t device, uint32_t other_device, uint64_t* links);
constexpr uint64_t kHccsLink = 0x01;  // ACL_RT_DEVS_TOPOLOGY_HCCS

}  // namespace flashcomm::ascend
