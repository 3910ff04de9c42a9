#pragma once

#include <string>

#include "common/call.h"
#include "compute/operands.h"

namespace flashcomm {

// How one group moves the tensors of one device type. Arguments arrive checked, one call at a time.
// Every tensor returned is contiguous, and new unless it is the operands' `out`.
class Backend {
 public:
  Backend(int rank, int size) : rank_(rank), size_(size) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual const char* name() const = 0;

  // Talks to no other rank. It is the route that `commit` gives if the ranks' own operands are alike.
  Route route(const Call& call, const Operands& operands) const;
  // The route of a call that is about to run, with any set-up that it needs done. The signature has no route yet.
  Route commit(const Call& call, const Operands& operands, const Signature& signature);

  Results run(const Call& call, const Route& route, const Operands& operands);
  // Completes the result of one deferred call, or of all. A back end that gains nothing by deferring has none left.
  virtual void finish(const at::Tensor& /*sum*/) {}
  virtual void finish_all() {}

  // The last step of set-up. Collective. With `check_calls`, no comparison of a call may be put off.
  virtual void connect(bool /*check_calls*/) {}
  // Set-up that the first call would otherwise do. Collective.
  virtual void warm_up() {}
  // Whether sending takes long enough for FC1 or overlap to gain anything.
  virtual bool crosses_links() const { return true; }
  // While a device graph is being captured, nothing is sent yet.
  virtual bool is_capturing() const { return false; }
  // Also true where it cannot be told. The host must then not wait for the device unasked.
  virtual bool may_be_capturing() const { return is_capturing(); }
  // Whether the ranks compare the next call's signature before it returns. If not, they do so with a later call's.
  virtual bool compares_next_call() const { return true; }
  // Has the next call compare all that are still to be compared. False if there are none, or it cannot be done now.
  virtual bool ask_for_comparison() { return false; }
  // Precedes `run`.
  virtual void begin(const Signature& /*signature*/) {}
  // Whether the peers may have seen anything of the call that has begun. If not, it can still be skipped.
  virtual bool has_sent() const { return true; }
  // This rank stays out of call `number`, because of `error`. Peers that make it fail; if none does, nothing breaks.
  virtual void skip(uint64_t /*number*/, const std::string& /*error*/, bool /*may_wait*/) {}
  // This rank stays out of all calls from `first` on, and they fail on every rank. A peer that is still in an earlier
  // call completes it. May be called again, and from any thread; the first cause is kept.
  virtual void abort(uint64_t first, const std::string& cause) = 0;
  // After `abort`: waits until nothing of this back end can meet the set-up of a new one, or throws a GroupFault.
  virtual void await_aborts() {}
  // The process group has been destroyed, so no call follows. Tells the peers, if they would not otherwise learn of it.
  virtual void leave() {}

 protected:
  // `route`, for a call that is neither deferred nor quantised on the wire.
  virtual Route commit_route(const Call& call, const Operands& operands, const Signature& /*signature*/) {
    return route(call, operands);
  }

  // An all-reduce or a reduce-scatter of x, as the call's op says. The bias, if any, is added after the sum, to real
  // rows.
  virtual at::Tensor reduce(const Call& call, const Operands& operands) = 0;
  virtual at::Tensor gather(const Call& call, const at::Tensor& x) = 0;

  // For a call with a matmul whose `fusion` is not off.
  virtual Route choose_route(const Call& call, const Operands& operands) const = 0;
  virtual at::Tensor fused_reduce(const Call& call, const Route& route, const Operands& operands) = 0;
  virtual at::Tensor fused_gather(const Call& call, const Route& route, const Operands& operands) = 0;

  // Why the int8 wire would gain nothing in this call; null if it would.
  virtual const char* wire_obstacle(const Call& call, const Operands& operands) const = 0;
  // The route and the sum of a call that is deferred, or quantised on the wire. A vendor's fused op can be neither.
  virtual Route own_route(const Call& call, const Operands& operands) const { return choose_route(call, operands); }
  virtual at::Tensor own_reduce(const Call& call, const Route& route, const Operands& operands) {
    return plain_reduce(call, route, operands);
  }

  // The matmul, then the collective.
  virtual at::Tensor unfused_reduce(const Call& call, const Operands& operands) = 0;

  // For a call with a norm. By default the norm is a pass of its own, after the sum.
  virtual Route norm_route() const { return {.reason = "the residual and the norm follow the sum"}; }
  virtual Results reduce_and_norm(const Call& call, const Route& route, const Operands& operands);

  // Every token's x_scale, for an int8 call. The scales travel apart from the rows.
  at::Tensor gather_scales(const Call& call, const Operands& operands);

 private:
  at::Tensor reduce_by(const Route& route, const Call& call, const Operands& operands);
  at::Tensor plain_reduce(const Call& call, const Route& route, const Operands& operands);
  at::Tensor unfused_gather(const Call& call, const Operands& operands);

  int rank_;
  int size_;
};

}  // namespace flashcomm
