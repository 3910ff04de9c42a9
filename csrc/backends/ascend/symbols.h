// The C++ functions of libtorch_npu that we call without its headers. The tests check these against the headers.
#pragma once

#include <string>

namespace flashcomm::ascend {

// c10d_npu::ProcessGroupHCCL::getHcclCommName. In the Itanium ABI, `this` is passed as a first argument would be.
template <typename Group>
using GetHcclCommName = std::string(Group* self, int rank, bool create);
constexpr const char* kGetHcclCommName = "_ZN8c10d_npu16ProcessGroupHCCL15getHcclCommNameB5cxx11Eib";
constexpr const char* kProcessGroupHccl = "N8c10d_npu16ProcessGroupHCCLE";

using GetCannVersion = std::string(const std::string& package);
constexpr const char* kGetCannVersion = "_Z14GetCANNVersionRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

// c10_npu::currentStreamCaptureStatusMayInitCtx, whose result is an enum with 0 for no capture.
using CaptureStatus = int();
constexpr const char* kCaptureStatus = "_ZN7c10_npu36currentStreamCaptureStatusMayInitCtxEv";

}  // namespace flashcomm::ascend
