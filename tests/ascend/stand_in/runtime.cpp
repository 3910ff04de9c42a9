// Devices and their memory, which is the host's.
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "calls.h"
#include "streams.h"
#include "toolkit.h"

namespace stand_in {
namespace {

constexpr int32_t kDevices = 32;
constexpr size_t kDeviceBytes = size_t{64} << 30U;
constexpr size_t kAlignment = 512;
constexpr Status kBadDevice = 107001;
constexpr Status kOutOfMemory = 207001;

// A context is the address of its device's element.
std::array<std::atomic<bool>, kDevices> context_made;
thread_local int32_t current_device = -1;
// Set where aclInit's configuration names one, for threads that have chosen none.
std::atomic<int32_t> default_device = -1;

int32_t device() {
  return current_device >= 0 ? current_device : default_device.load();
}

Details describe_copy(size_t bytes, int kind) {
  constexpr std::array kKinds{"host_to_host", "host_to_device", "device_to_host", "device_to_device"};
  const char* name = static_cast<size_t>(kind) < kKinds.size() ? kKinds[kind] : "other";
  return Details().text("kind", name).number("bytes", static_cast<int64_t>(bytes));
}

}  // namespace

// Settings that mean nothing on the host.
ACCEPTED(aclAppLog)
ACCEPTED(aclFinalize)
ACCEPTED(aclrtCtxSetSysParamOpt)
ACCEPTED(aclrtDeviceEnablePeerAccess)
ACCEPTED(aclrtGetLastError)
ACCEPTED(aclrtPeekAtLastError)
ACCEPTED(aclrtResetDevice)
ACCEPTED(aclrtSetDeviceSatMode)
ACCEPTED(aclrtSetOpExecuteTimeOut)
ACCEPTED(aclrtSetOpWaitTimeout)
ACCEPTED(aclrtSetStreamAttribute)
ACCEPTED(aclrtSetStreamFailureMode)
ACCEPTED(aclrtSetStreamOverflowSwitch)
ACCEPTED(aclrtSetSysParamOpt)
ACCEPTED(aclSetCompileopt)
ACCEPTED(HcclSetConfig)
ACCEPTED(MsprofRegisterCallback)

// From toolkit 8.3 on, torch_npu sets the device lazily, and counts on a configuration that makes device 0 the default.
CANN_API Status aclInit(const char* /*configuration*/) {
  if (toolkit_at_least(8, 3)) default_device = 0;
  return kSuccess;
}

CANN_API Status aclrtSetOpExecuteTimeOutV2(uint64_t timeout, uint64_t* granted) {
  *granted = timeout;
  return kSuccess;
}

CANN_API Status aclmdlRICaptureThreadExchangeMode(int* mode) {
  thread_local int current = 0;
  std::swap(*mode, current);
  return kSuccess;
}

CANN_API Status aclrtGetSysParamOpt(int /*option*/, int64_t* value) {
  *value = 0;
  return kSuccess;
}

CANN_API Status aclrtGetDeviceCount(uint32_t* count) {
  *count = kDevices;
  return kSuccess;
}

CANN_API Status aclrtSetDevice(int32_t index) {
  if (index < 0 || index >= kDevices) return kBadDevice;
  current_device = index;
  context_made[index] = true;
  return kSuccess;
}

CANN_API Status aclrtGetDevice(int32_t* index) {
  if (device() < 0) return kNoDeviceSet;
  *index = device();
  return kSuccess;
}

CANN_API Status aclrtGetCurrentContext(std::atomic<bool>** context) {
  if (device() < 0) return kNoDeviceSet;
  *context = &context_made[device()];
  return kSuccess;
}

CANN_API Status aclrtSetCurrentContext(const std::atomic<bool>* context) {
  return aclrtSetDevice(static_cast<int32_t>(context - context_made.data()));
}

CANN_API Status aclrtGetPrimaryCtxState(int32_t index, uint32_t* /*flags*/, int32_t* active) {
  *active = context_made.at(index);
  return kSuccess;
}

CANN_API Status aclrtDeviceCanAccessPeer(int32_t* can_access, int32_t /*device*/, int32_t /*peer*/) {
  *can_access = 1;
  return kSuccess;
}

// The counts of cores and the size of the cache: any positive number will do.
CANN_API Status aclGetDeviceCapability(uint32_t /*device*/, int /*property*/, int64_t* value) {
  *value = 1;
  return kSuccess;
}

CANN_API Status aclrtGetStreamResLimit(const Stream* /*stream*/, int /*kind*/, uint32_t* cores) {
  *cores = 1;
  return kSuccess;
}

// Devices form meshes of STAND_IN_MESH, with HCCS inside each and PCIe between them.
CANN_API Status aclrtGetDevicesTopo(uint32_t one, uint32_t other, uint64_t* links) {
  constexpr uint64_t kHccs = 0x01, kPcieSwitch = 0x02;
  if (one >= kDevices || other >= kDevices) return kBadDevice;
  const auto mesh = std::strtoul(setting("STAND_IN_MESH", "32"), nullptr, 10);
  *links = one / mesh == other / mesh ? kHccs : kPcieSwitch;
  return kSuccess;
}

CANN_API Status aclrtGetMemInfo(int /*kind*/, size_t* free, size_t* total) {
  *free = *total = kDeviceBytes;
  return kSuccess;
}

// New memory is all ones, which is NaN in every floating type.
CANN_API Status aclrtMalloc(void** memory, size_t bytes, int /*policy*/) {
  if (bytes > kDeviceBytes || posix_memalign(memory, kAlignment, bytes) != 0) return kOutOfMemory;
  std::memset(*memory, 0xff, bytes);
  return kSuccess;
}

CANN_API Status aclrtFree(void* memory) {
  std::free(memory);
  return kSuccess;
}

CANN_API Status aclrtMallocAlign32(void** memory, size_t bytes, int policy) {
  return aclrtMalloc(memory, bytes, policy);
}
CANN_API Status aclrtMallocHost(void** memory, size_t bytes) {
  return aclrtMalloc(memory, bytes, 0);
}
CANN_API Status aclrtMallocHostWithCfg(void** memory, size_t bytes, const void* /*configuration*/) {
  return aclrtMallocHost(memory, bytes);
}
CANN_API Status aclrtFreeHost(void* memory) {
  return aclrtFree(memory);
}

CANN_API Status aclrtMemcpy(void* to, size_t /*room*/, const void* from, size_t bytes, int kind) {
  record(__func__, describe_copy(bytes, kind));
  return guarded(__func__, kStreamIsCaptured, [&] {
    require_no_capture();
    std::memmove(to, from, bytes);
  });
}

CANN_API Status aclrtMemcpyAsync(void* to, size_t /*room*/, const void* from, size_t bytes, int kind,
                                 const Stream* stream) {
  record(__func__, describe_copy(bytes, kind));
  launch(stream, [=] { std::memmove(to, from, bytes); });
  return kSuccess;
}

CANN_API Status aclrtMemset(void* memory, size_t /*room*/, int32_t value, size_t bytes) {
  std::memset(memory, value, bytes);
  return kSuccess;
}

CANN_API Status aclrtMemsetAsync(void* memory, size_t /*room*/, int32_t value, size_t bytes, const Stream* stream) {
  record(__func__);
  launch(stream, [=] { std::memset(memory, value, bytes); });
  return kSuccess;
}

}  // namespace stand_in
