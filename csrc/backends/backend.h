#pragma once

#include <string>

#include "backends/operands.h"
#include "common/call.h"

namespace flashcomm {

// How one group moves the tensors of one device type. Arguments arrive checked, one call at a time.
// Every tensor returned is new and contiguous.
class Backend {
 public:
  Backend(int rank, int size) : rank_(rank), size_(size) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual const char* name() const = 0;

  // Talks to no other rank, yet all ranks get the same answer.
  Route route(const Call& call, const Operands& operands) const;
  // The route of a call that is about to run, with any set-up that it needs done.
  virtual Route commit_route(const Call& call, const Operands& operands) { return route(call, operands); }

  at::Tensor run(const Call& call, const Route& route, const Operands& operands);

  // Set-up that the first call would otherwise do. Collective.
  virtual void warm_up() {}
  // Whether `begin` has the ranks compare their signatures.
  virtual bool compares_calls() const { return false; }
  // Precedes `run`.
  virtual void begin(const Signature& /*signature*/) {}
  // This rank's call `number` failed before `begin`.
  virtual void skip(uint64_t /*number*/, bool /*may_wait*/) {}
  // The ranks are out of step for good. May be called from any thread.
  virtual void abort(const std::string& cause) = 0;

 protected:
  // An all-reduce or a reduce-scatter, as the call's op says. `bias`, if defined, is added after the sum, to real rows.
  virtual at::Tensor reduce(const Call& call, const at::Tensor& x, const at::Tensor& bias) = 0;
  virtual at::Tensor gather(const Call& call, const at::Tensor& x) = 0;

  // For a call with a matmul whose `fusion` is not off.
  virtual Route choose_route(const Call& call, const Operands& operands) const = 0;
  virtual at::Tensor fused_reduce(const Call& call, const Route& route, const Operands& operands) = 0;
  virtual at::Tensor fused_gather(const Call& call, const Route& route, const Operands& operands) = 0;

  // The matmul, then the collective.
  virtual at::Tensor unfused_reduce(const Call& call, const Operands& operands);

  // Every token's x_scale, for an int8 call. The scales travel apart from the rows.
  at::Tensor gather_scales(const Call& call, const Operands& operands);

 private:
  at::Tensor unfused_gather(const Call& call, const Operands& operands);

  int rank_;
  int size_;
};

}  // namespace flashcomm
