#include "comm/group/ucx_setup.h"

#include "comm/backends/ucx/ucx_backend.h"
#include "comm/group/first_failure.h"

namespace flashcomm {
namespace {

Hosts one_rank_each(int size) {
  Hosts hosts;
  for (int rank = 0; rank < size; ++rank) hosts.push_back({rank});
  return hosts;
}

std::unique_ptr<Backend> make_ucx_backend(const Transport& transport, Hosts hosts, std::unique_ptr<ucx::Mesh> mesh,
                                          std::unique_ptr<shm::Channel> channel) {
  return std::make_unique<UcxBackend>(
      std::make_unique<UcxTransport>(transport, std::move(hosts), std::move(mesh), std::move(channel)));
}

}  // namespace

UcxOutcome connect_ucx(Rendezvous& ranks, const Hosts& hosts) {
  const Transport& transport = ranks.transport();
  std::unique_ptr<ucx::Mesh> mesh;
  ucx::Address address{};
  Failure failure = first_failure<ucx::Unavailable>(ranks, [&] {
    mesh =
        std::make_unique<ucx::Mesh>(transport.rank(), transport.size(), [&transport] { return transport.timeout(); });
    address = mesh->address();
  });
  if (failure) return {nullptr, failure.text};

  const std::vector addresses = ranks.all_gather_value(address);
  failure = first_failure<ucx::Unavailable>(ranks, [&] { mesh->connect(addresses); });
  if (failure) return {nullptr, failure.text};

  // On one host, ucx is only chosen by name, and then it is meant to carry the data.
  if (hosts.size() > 1 && std::ssize(hosts) < transport.size()) {
    if (ShmOutcome shm = connect_shm(ranks, hosts); !shm.failure) {
      return {make_ucx_backend(transport, hosts, std::move(mesh), std::move(shm.channel))};
    }
  }
  return {make_ucx_backend(transport, one_rank_each(transport.size()), std::move(mesh), nullptr)};
}

std::unique_ptr<Backend> preview_ucx(const Transport& transport) {
  return make_ucx_backend(transport, one_rank_each(transport.size()), nullptr, nullptr);
}

}  // namespace flashcomm
