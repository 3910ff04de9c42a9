// An HCCL communicator: the processes of one machine, meeting in shared memory.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tensor.h"

namespace stand_in {

// The numbers are those of HcclReduceOp.
enum class ReduceOp : int { kSum, kProduct, kMax, kMin };

// Where the shared memory is. It has no name, so it goes when its processes do, however they end.
struct MeetingPoint {
  int process;
  int descriptor;

  static MeetingPoint create();
};

// Each collective takes `what`, a description of the call that must be the same on every rank.
class Communicator {
 public:
  // Returns once every rank has joined.
  Communicator(MeetingPoint point, std::string name, int64_t size, int64_t rank, int64_t buffer_megabytes);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // The tensors are contiguous.
  void all_gather(const std::string& what, const Tensor& mine, const Tensor& all);
  void all_to_all(const std::string& what, const Tensor& mine, const Tensor& theirs);
  void broadcast(const std::string& what, const Tensor& tensor, int64_t root);
  void all_reduce(const std::string& what, const Tensor& mine, ReduceOp op, const Tensor& out);
  void reduce_scatter(const std::string& what, const Tensor& mine, ReduceOp op, const Tensor& out);

  const std::string name;
  const int64_t size;
  const int64_t rank;
  const int64_t buffer_megabytes;
  // The comm_mode of the first fused all-reduce that named one.
  std::string engine;

 private:
  struct Shared;
  // Given each rank's tensor piece by piece, the ranks in order, with the index of the piece's first element.
  using Receiver = std::function<void(int64_t from, int64_t start, const Tensor& piece)>;

  void wait_for_all();
  void exchange(const std::string& what, const Tensor& mine, const Receiver& receive);
  void reduce(const std::string& what, const Tensor& mine, ReduceOp op, int64_t first, const Tensor& out);

  std::shared_ptr<Shared> shared_;
};

// The living communicator that HcclGetCommName calls `name`. Refuses any other name.
std::shared_ptr<Communicator> find_communicator(const std::string& name);

}  // namespace stand_in
