#pragma once

#include <array>
#include <vector>

#include "comm/transport/transport.h"
#include "common/call.h"

namespace flashcomm {

// Keeps ranks in step over a transport that has only collectives. Its methods are those of a Backend.
//
// Failures go on the transport's fault board. To compare calls takes a collective of its own, for which the host must
// wait for the device. So an accelerator's calls go into a running digest, and only that is compared, now and then.
class Lockstep {
 public:
  enum class Comparison { kNever, kAtIntervals, kAtEachCall };
  static constexpr size_t kInterval = 256;  // calls
  using Note = std::array<int64_t, 3>;

  Lockstep(const Transport& transport, at::Device device, Comparison comparison)
      : transport_(transport), device_(device), comparison_(comparison) {}

  bool compares_each_call() const { return comparison_ == Comparison::kAtEachCall; }
  // Whether the next call should be compared, and with it all since the last that was.
  bool is_due() const { return is_asked_for_ || history_.size() + 1 >= kInterval; }
  // Makes it due, unless there is nothing to compare. Returns whether there is.
  bool ask_for_comparison() { return is_asked_for_ = !history_.empty() || captured_.calls > 0; }

  void begin(const Signature& signature, bool compare_now, bool is_captured);
  // Every rank's note on a call that has not yet begun; none if a capture leaves no way to exchange them. Collective.
  std::vector<Note> exchange(const Signature& signature, const Note& mine, bool is_captured);
  bool has_sent() const { return !transport_.is_dedicated() || transport_.started() != started_before_call_; }
  void skip(uint64_t number, const std::string& error, bool may_wait);
  void abort(uint64_t first, const std::string& cause) const;
  void await_aborts() const;

 private:
  struct Digest {
    uint64_t calls = 0;
    uint64_t value = 0;

    void add(const Signature& call);
    bool operator==(const Digest&) const = default;
  };

  struct Report {
    Signature call = {};
    Digest launched = {};
    Digest captured = {};
    Note note = {};
    bool skipped = false;
    char error[199] = {};
  };

  // These throw a GroupFault on all ranks unless all have made the same calls, or all skip this one.
  std::vector<Report> compare(Report mine);
  void compare_calls(const std::vector<Report>& reports) const;
  std::string first_difference(int rank) const;

  const Transport& transport_;
  at::Device device_;
  Comparison comparison_;
  uint64_t started_before_call_ = 0;

  // Since the last comparison.
  Digest launched_;
  Digest captured_;
  std::vector<Signature> history_;  // the first of the launched calls, by which a difference is named
  bool is_asked_for_ = false;
};

}  // namespace flashcomm
