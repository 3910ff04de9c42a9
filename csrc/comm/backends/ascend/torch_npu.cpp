#include "comm/backends/ascend/torch_npu.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/backends/ascend/symbols.h"
#include "common/settings.h"

namespace flashcomm::ascend {
namespace {

constexpr int64_t kNzFormat = 29;  // ACL_FORMAT_FRACTAL_NZ
constexpr int64_t kDefaultHcclBufferMb = 200;

void* find_symbol(const char* library, const char* symbol, int flags = RTLD_NOLOAD) {
  void* handle = dlopen(library, RTLD_LAZY | flags);
  return handle != nullptr ? dlsym(handle, symbol) : nullptr;
}

template <typename Function>
Function* require(const char* library, const char* symbol) {
  void* address = find_symbol(library, symbol);
  TORCH_CHECK(address != nullptr, "flashcomm: no loaded ", library, " exports ", symbol,
              ", so this torch_npu or CANN release is not supported");
  return reinterpret_cast<Function*>(address);
}

int64_t hccl_buffer_mb() {
  const char* text = std::getenv("HCCL_BUFFSIZE");
  return text != nullptr && *text != '\0' ? std::strtoll(text, nullptr, 10) : kDefaultHcclBufferMb;
}

bool has_entry(const char* name) {
  // torch_npu loads the ACLNN libraries only at its first op.
  return std::ranges::any_of(std::array{"libopapi.so", "libopapi_nn.so", "libopapi_transformer.so"},
                             [&](const char* library) { return find_symbol(library, name, 0); });
}

// Of one of CANN's packages, or of the toolkit if the package does not tell.
int64_t release_of(const char* package) {
  auto* version_of = require<GetCannVersion>("libtorch_npu.so", kGetCannVersion);
  const std::string own = version_of(package);
  return parse_version(own.empty() ? version_of("CANN") : own);
}

bool all_reduce_takes_mode() {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("npu::npu_mm_all_reduce_base", "");
  return op.schema().argumentIndexWithName("comm_mode") && has_entry("aclnnMatmulAllReduceV3");
}

}  // namespace

std::string soc_name() {
  const char* name = require<const char*()>("libascendcl.so", "aclrtGetSocName")();
  return name != nullptr ? name : "";
}

Platform local_platform() {
  return {.chip = chip_named(soc_name()),
          .toolkit = release_of("CANN"),
          .ops_transformer = release_of("ops_transformer"),
          .hccl_buffer_mb = hccl_buffer_mb(),
          .all_reduce_takes_mode = all_reduce_takes_mode(),
          .ccu_scheduling = normalize(env_text("HCCL_OP_EXPANSION_MODE", "")) == "ccu_sched"};
}

Location location_of(int device_index) {
  std::string boot;  // the containers of a host share it
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const std::hash<std::string> digest;
  return {.host = digest(boot), .view = digest(env_text("ASCEND_RT_VISIBLE_DEVICES", "")), .device = device_index};
}

Links link_between(int device_index, int other_index) {
  // Older toolkits lack it.
  auto* topology = reinterpret_cast<GetDevicesTopo*>(find_symbol("libascendcl.so", "aclrtGetDevicesTopo"));
  uint64_t links = 0;
  if (topology == nullptr || topology(device_index, other_index, &links) != 0) return Links::kUnknownInOneHost;
  return (links & kHccsLink) != 0 ? Links::kHccsMesh : Links::kPcie;
}

Chip chip_of(const at::Tensor& tensor) {
  if (!tensor.device().is_privateuseone() || c10::get_privateuse1_backend() != "npu") return Chip::kUnknown;
  static const Chip chip = local_platform().chip;
  return chip;
}

bool is_installed(const Kernel& kernel) {
  return c10::Dispatcher::singleton().findSchema({kernel.op, ""}) &&
         (kernel.entry == nullptr || has_entry(kernel.entry)) &&
         (chip_named(soc_name()) != Chip::kA5 || release_of(kernel.package) >= kernel.on_a5_since);
}

bool is_capturing() {
  static auto* status = require<CaptureStatus>("libtorch_npu.so", kCaptureStatus);
  return status() != 0;
}

bool is_nz(const at::Tensor& tensor) {
  static const auto format_of =
      c10::Dispatcher::singleton().findSchemaOrThrow("npu::get_npu_format", "").typed<int64_t(const at::Tensor&)>();
  return format_of.call(tensor) == kNzFormat;
}

at::Tensor without_nz(const at::Tensor& w) {
  constexpr int64_t kPlainFormat = 2;
  const bool is_transposed = !w.is_contiguous();
  const at::Tensor plain =
      call("npu::npu_format_cast", {{"input", is_transposed ? w.t() : w}, {"acl_format", kPlainFormat}})[0].toTensor();
  return is_transposed ? plain.t() : plain;
}

void* as_hccl(c10d::Backend& backend) {
  return std::strcmp(typeid(backend).name(), kProcessGroupHccl) == 0 ? dynamic_cast<void*>(&backend) : nullptr;
}

std::optional<int64_t> own_buffer_mb(void* hccl) {
  static auto* options_of = require<GetOptions>("libtorch_npu.so", kGetOptions);
  const auto options = options_of(hccl);
  const auto& config = static_cast<const HcclOptions&>(*options).hccl_config;
  const auto found = config.find("hccl_buffer_size");
  const uint32_t* megabytes = found == config.end() ? nullptr : std::get_if<uint32_t>(&found->second);
  return megabytes == nullptr ? std::nullopt : std::optional<int64_t>(*megabytes);
}

std::string hccl_comm_name(void* hccl, int device_index) {
  static auto* comm_name = require<GetHcclCommName<void>>("libtorch_npu.so", kGetHcclCommName);
  return comm_name(hccl, device_index, true);
}

std::vector<c10::IValue> call(const char* op,
                              std::initializer_list<std::pair<std::string_view, c10::IValue>> arguments) {
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(op, "");
  const c10::FunctionSchema& schema = handle.schema();
  std::vector<c10::IValue> stack;
  stack.reserve(schema.arguments().size());
  for (const c10::Argument& argument : schema.arguments()) {
    stack.push_back(argument.default_value().value_or(c10::IValue()));
  }
  for (const auto& [name, value] : arguments) {
    if (value.isNone()) continue;
    const std::optional<int> index = schema.argumentIndexWithName(name);
    if (!index) C10_THROW_ERROR(Error, c10::str("flashcomm: this torch_npu's ", op, " has no argument '", name, "'"));
    stack[*index] = value;
  }
  handle.callBoxed(stack);
  return stack;
}

}  // namespace flashcomm::ascend
