// An MLP block under FlashComm1 on two processes, checked against the whole block in float64.
#include <flashcomm/flashcomm.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "store_backend.h"

namespace {

constexpr int kRanks = 2;

// Weights are [out, in], as in nn.Linear. Each rank holds some rows of `up` and the same columns of `down`.
struct Weights {
  at::Tensor up, down, bias;
};

at::Tensor normalize(const at::Tensor& x) {
  return at::rms_norm(x, {x.size(-1)}, {}, 1e-6);
}

// Between blocks an engine would keep `x` sharded, and gather only after the last. With "auto" in place of "on" it
// would call mm_all_reduce wherever `ctx.enabled` is false.
at::Tensor block(const at::Tensor& whole, const Weights& mine, const flashcomm::Communicator& group) {
  const auto ctx = flashcomm::build_context({whole.size(0), whole.size(1)}, group, {.config = {.fc1 = "on"}});
  const at::Tensor x = flashcomm::shard_sequence(whole, ctx);
  const at::Tensor inner = flashcomm::all_gather_mm(normalize(x), mine.up.t(), group, ctx.num_tokens).relu();
  const at::Tensor y = flashcomm::mm_reduce_scatter(inner, mine.down.t(), group, {.bias = mine.bias}, ctx.align);
  return flashcomm::gather_sequence(x + y, ctx);
}

bool run(int rank, const std::string& store_file) {
  const c10::InferenceMode inference;
  const auto store = c10::make_intrusive<c10d::FileStore>(store_file, kRanks);
  const flashcomm::Communicator group(c10::make_intrusive<StoreBackend>(store, rank, kRanks));

  at::manual_seed(0);
  const at::Tensor x = at::randn({3, 7, 48}), up = at::randn({80, 48}), down = at::randn({48, 80}),
                   bias = at::randn(48);
  const at::Tensor got = block(x, {up.chunk(kRanks, 0)[rank], down.chunk(kRanks, 1)[rank], bias}, group);

  const auto wide = [](const at::Tensor& tensor) { return tensor.to(at::kDouble); };
  const at::Tensor expected =
      wide(x) + at::linear(at::linear(normalize(wide(x)), wide(up)).relu(), wide(down), wide(bias));
  const auto error = ((got - expected).abs().max() / expected.abs().max()).item<double>();
  std::cout << c10::str("rank ", rank, " on ", group.backend_name(), ": relative error ", error, "\n");
  return error < 1e-5;
}

}  // namespace

int main() try {
  const auto store_file = std::filesystem::temp_directory_path() / ("fc1_block." + std::to_string(getpid()));
  const pid_t child = fork();
  TORCH_CHECK(child >= 0, "cannot start the second rank");
  const bool right = run(child == 0 ? 1 : 0, store_file);
  int status = 0;
  if (child != 0) waitpid(child, &status, 0);
  return right && status == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
