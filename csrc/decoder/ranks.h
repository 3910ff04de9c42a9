// The matmuls and collectives of one pass. Under FC1 the rows between two blocks are this rank's share of the tokens;
// otherwise they are all of them.
#pragma once

#include "decoder/decoder.h"
#include "ops/ops.h"

namespace flashcomm::decoder {

class Ranks {
 public:
  // Without a group, a rank is alone, and its sums are its own results.
  Ranks(Group* group, const Schedule& schedule, at::ScalarType type)
      : group_(group), schedule_(schedule), type_(type) {}

  bool shards_tokens() const { return schedule_.fc1_tokens > 0; }
  int64_t rank() const { return group_ != nullptr ? group_->rank() : 0; }
  int64_t size() const { return group_ != nullptr ? group_->size() : 1; }

  // A column-parallel matmul, for all tokens.
  at::Tensor project(const Normed& x, const Linear& linear) const;
  // A row-parallel matmul and its sum. If that is `deferred`, it is complete only after `finish`.
  at::Tensor reduce(const at::Tensor& x, const Linear& linear, bool deferred) const;
  void finish(const at::Tensor& sum) const;

  // Whether `reduce_and_norm` serves this pass. An accelerator's norm is a kernel of its own, which also quantises.
  bool fuses_norms(const at::Tensor& x) const { return group_ != nullptr && x.is_cpu() && !shards_tokens(); }
  Results reduce_and_norm(const at::Tensor& x, const Linear& linear, const Norm& norm) const;

  // The first `rows` of all ranks' rows.
  at::Tensor gather(const at::Tensor& x, int64_t rows) const;
  // The sum of partial results for all tokens.
  at::Tensor sum(const at::Tensor& partial, std::string_view wire) const;

 private:
  template <typename Body>
  auto with_arguments(const Normed& x, const Linear& linear, const Body& body) const;

  Group* group_;
  const Schedule& schedule_;
  at::ScalarType type_;
};

}  // namespace flashcomm::decoder
