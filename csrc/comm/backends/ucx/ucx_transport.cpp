#include "comm/backends/ucx/ucx_transport.h"

#include <cstring>

#include "common/fault.h"
#include "compute/cpu.h"

namespace flashcomm {
namespace {

constexpr int kAllHoldIt = -1;

// Part `index` of a contiguous tensor, on its way to or from `peer`.
ucx::Mesh::Transfer part_for(int peer, const at::Tensor& tensor, int64_t index, int64_t bytes) {
  return {peer, static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())) + index * bytes, bytes};
}

void copy_part(const at::Tensor& to, int64_t to_index, const at::Tensor& from, int64_t from_index, int64_t bytes) {
  std::copy_n(part_for(0, from, from_index, bytes).data, bytes, part_for(0, to, to_index, bytes).data);
}

}  // namespace

UcxTransport::UcxTransport(const Transport& set_up_over, Hosts hosts, std::unique_ptr<ucx::Mesh> mesh,
                           std::unique_ptr<shm::Channel> channel)
    : Transport(set_up_over.rank(), set_up_over.size()),
      set_up_over_(set_up_over),
      hosts_(std::move(hosts)),
      mesh_(std::move(mesh)),
      channel_(channel.get()) {
  while (std::ranges::count(hosts_[host_], rank()) == 0) ++host_;
  position_ = std::ranges::find(hosts_[host_], rank()) - hosts_[host_].begin();
  if (channel) neighbours_ = std::make_unique<ShmBackend>(channel_->rank(), channel_->size(), std::move(channel));
}

template <typename Step>
auto UcxTransport::spreading_faults(const Step& step) const {
  try {
    return step();
  } catch (const GroupFault& fault) {
    break_with(mesh_->oldest_call(), fault.cause());
    throw;
  }
}

void UcxTransport::begin(const Signature& signature) {
  mesh_->begin_call(signature);
  if (channel_ != nullptr) {
    channel_->begin_call(signature);
    spreading_faults([&] { channel_->exchange(); });  // from here on, one rank speaks for its host
  }
  if (signature.tokens * signature.cols == 0) {  // nothing will travel, but the calls are still compared
    const at::Tensor nothing = cpu::empty({0}, at::kChar);
    gather_partials(nothing, nothing)();
  }
  started_before_call_ = started_;
}

void UcxTransport::skip(uint64_t number, const std::string& error) {
  mesh_->skip_call(number, error);
  if (channel_ != nullptr) channel_->skip_call(number, error);
}

void UcxTransport::break_with(uint64_t first, const std::string& cause) const {
  if (mesh_) mesh_->break_with(first, cause);
  if (channel_ != nullptr) channel_->break_with(cause);
}

void UcxTransport::leave() {
  mesh_.reset();
  channel_ = nullptr;
  neighbours_.reset();
}

at::Tensor UcxTransport::sum_on_host(const at::Tensor& matrix) const {
  if (!neighbours_) return matrix;
  ++started_;
  const Call call{Op::kAllReduce, matrix.size(0), matrix.size(0), matrix.size(1)};
  return spreading_faults([&] { return neighbours_->run(call, {}, {matrix}).out; });
}

Transport::Wait UcxTransport::gather_partials(const at::Tensor& out, const at::Tensor& in) const {
  const auto bytes = static_cast<int64_t>(in.nbytes());
  Transfers sends, receives;
  for (int host = 0; position_ == 0 && host < senders(); ++host) {
    if (host == host_) continue;
    sends.push_back(part_for(partner(host, 0), in, 0, bytes));
    receives.push_back(part_for(partner(host, 0), out, host, bytes));
  }
  std::vector<int> holders(neighbours_ ? senders() : 0, partner(host_, 0));
  if (neighbours_) holders[host_] = kAllHoldIt;
  Wait wait = exchange(sends, receives, out, in, std::move(holders));
  copy_part(out, host_, in, 0, bytes);
  return wait;
}

Transport::Wait UcxTransport::all_to_all(const at::Tensor& out, const at::Tensor& in) const {
  const int64_t bytes = static_cast<int64_t>(in.nbytes()) / size();
  Transfers sends, receives;
  for (int host = 0; host < senders(); ++host) {
    if (host == host_) continue;
    for (size_t position = position_; position < hosts_[host].size(); position += hosts_[host_].size()) {
      sends.push_back(part_for(hosts_[host][position], in, hosts_[host][position], bytes));
    }
    receives.push_back(part_for(partner(host, position_), out, host, bytes));
  }
  Wait wait = exchange(sends, receives, out, in);
  copy_part(out, host_, in, rank(), bytes);
  return wait;
}

Transport::Wait UcxTransport::all_gather(const at::Tensor& out, const at::Tensor& in) const {
  const auto bytes = static_cast<int64_t>(in.nbytes());
  Transfers sends, receives;
  std::vector<int> holders(size());
  for (int host = 0; host < senders(); ++host) {
    if (host != host_) sends.push_back(part_for(partner(host, position_), in, 0, bytes));
    for (size_t position = 0; position < hosts_[host].size(); ++position) {
      const int owner = hosts_[host][position];
      holders[owner] = partner(host_, position);
      if (host != host_ && holders[owner] == rank()) receives.push_back(part_for(owner, out, owner, bytes));
    }
  }
  Wait wait = exchange(sends, receives, out, in, std::move(holders));
  copy_part(out, rank(), in, 0, bytes);
  return wait;
}

Transport::Wait UcxTransport::exchange(const Transfers& sends, const Transfers& receives, const at::Tensor& out,
                                       const at::Tensor& in, std::vector<int> holders) const {
  ++started_;
  const uint64_t step = mesh_->post(sends, receives, std::make_shared<std::pair<at::Tensor, at::Tensor>>(out, in));
  return [this, step, out, holders = std::move(holders)] {
    spreading_faults([&] {
      mesh_->wait(step);
      if (neighbours_ && !holders.empty()) share_on_host(out, holders);
    });
  };
}

void UcxTransport::share_on_host(const at::Tensor& out, const std::vector<int>& holders) const {
  auto* data = static_cast<std::byte*>(out.mutable_data_ptr());
  const auto total = static_cast<int64_t>(out.nbytes());
  const int64_t part = total / std::ssize(holders), room = channel_->size() * channel_->capacity();
  int64_t first = 0;
  do {  // an empty tensor takes a round too, which ends when the first rank has heard from the other hosts
    std::byte* area = channel_->area();
    const auto copy = [&](bool outwards) {
      for (int64_t index = 0; index < std::ssize(holders); ++index) {
        const int64_t begin = std::max(first, index * part), end = std::min(first + room, (index + 1) * part);
        if (begin >= end || holders[index] == kAllHoldIt || (holders[index] == rank()) != outwards) continue;
        std::byte* shared = area + (begin - first);
        std::memcpy(outwards ? shared : data + begin, outwards ? data + begin : shared, end - begin);
      }
    };
    copy(/*outwards=*/true);
    channel_->exchange();
    copy(/*outwards=*/false);
  } while ((first += room) < total);
}

}  // namespace flashcomm
