#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "api/communicator_state.h"
#include "comm/backends/vendor.h"
#include "comm/group/registry.h"
#include "comm/transport/c10d_transport.h"

namespace flashcomm {
namespace {

at::DeviceType device_type_of(c10d::Backend& backend) {
  if (const Vendor* vendor = vendor_of(&backend)) return vendor->device_type;
  return backend.getBackendName() == "nccl" ? at::kCUDA : at::kCPU;
}

}  // namespace

CommunicatorState& CommunicatorState::of(const Communicator& communicator) {
  TORCH_CHECK_VALUE(communicator.state_, "flashcomm: this Communicator has been moved from");
  return *communicator.state_;
}

at::DeviceType CommunicatorState::default_device_type() const {
  if (backend_ != nullptr) return device_type_of(*backend_);
  for (const at::Device& device : process_group_->getDeviceTypes()) {
    if (const auto type = device_type_of(*process_group_->getBackend(device.type())); type != at::kCPU) return type;
  }
  return at::kCPU;
}

at::Device CommunicatorState::device_or_default(std::optional<at::Device> device) const {
  const at::Device chosen = device.value_or(default_device_type());
  return chosen.is_cpu() || chosen.has_index() ? chosen : c10::impl::VirtualGuardImpl(chosen.type()).getDevice();
}

Group& CommunicatorState::group_for(at::Device device) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = groups_.find(device.type()); found != groups_.end()) return found->second;
  // Only HCCL and NCCL are known to serve one kind of device alone.
  const at::DeviceType only = backend_ != nullptr ? device_type_of(*backend_) : at::kCPU;
  TORCH_CHECK_VALUE(!device.is_meta() && (only == at::kCPU || only == device.type()), "flashcomm: the tensors are on ",
                    device, ", which this group does not serve");
  auto transport = backend_ != nullptr ? make_c10d_transport(*backend_) : transport_of(*process_group_, device);
  return groups_.try_emplace(device.type(), std::move(transport), device).first->second;
}

void CommunicatorState::skip(const std::string& error) {
  group_for(device_or_default({})).skip(error);
}

Thresholds CommunicatorState::thresholds(at::DeviceType type) {
  const std::scoped_lock lock(mutex_);
  const auto found = groups_.find(type);
  return found != groups_.end() ? found->second.thresholds() : Thresholds{};
}

Communicator::Communicator(c10d::ProcessGroup& group) : state_(std::make_shared<CommunicatorState>(group)) {}

Communicator::Communicator(c10d::Backend& backend) : state_(std::make_shared<CommunicatorState>(backend)) {}

void Communicator::keep(std::shared_ptr<void> owner) {
  state_->owner_ = std::move(owner);
}

int Communicator::rank() const {
  const CommunicatorState& state = CommunicatorState::of(*this);
  return state.backend_ != nullptr ? state.backend_->getRank() : state.process_group_->getRank();
}

int Communicator::size() const {
  const CommunicatorState& state = CommunicatorState::of(*this);
  return state.backend_ != nullptr ? state.backend_->getSize() : state.process_group_->getSize();
}

void Communicator::warmup(std::optional<c10::Device> device) const {
  CommunicatorState& state = CommunicatorState::of(*this);
  state.group_for(state.device_or_default(device)).warm_up();
}

std::string Communicator::backend_name(std::optional<c10::Device> device) const {
  CommunicatorState& state = CommunicatorState::of(*this);
  return state.group_for(state.device_or_default(device)).backend_name();
}

}  // namespace flashcomm
