#include "comm/backends/c10d/lockstep.h"

#include <algorithm>

#include "comm/transport/fault_board.h"
#include "common/fault.h"

namespace flashcomm {

void Lockstep::begin(const Signature& signature, bool compare_now) {
  FaultBoard* board = transport_.board();
  // An accelerator's waits do not watch the board, so there the comparison takes its place.
  if (board != nullptr && (transport_.is_dedicated() || !compare_now)) board->begin(signature);
  if (compare_now) compare({signature});
  started_before_call_ = transport_.started();
}

void Lockstep::skip(uint64_t number, const std::string& error, bool compare_now) const {
  if (FaultBoard* board = transport_.board()) board->skip(number, error);
  if (!compare_now || transport_.is_dedicated()) return;
  Report mine{{.number = number}, true};
  error.copy(mine.error, sizeof mine.error - 1);
  compare(mine);
}

void Lockstep::abort(uint64_t first, const std::string& cause) const {
  FaultBoard* board = transport_.board();
  const bool is_posted = board != nullptr && board->abort(first, cause);
  // A peer reads the board only while it waits, so that cannot stop a call that this rank has already joined.
  if (!is_posted || first == 0) transport_.abort();
}

void Lockstep::await_aborts() const {
  if (transport_.is_dedicated() || transport_.size() == 1) return;
  if (FaultBoard* board = transport_.board()) return board->await_aborts();
  // gloo's connections are closed by now. An accelerator's are in step if all ranks failed in the same place.
  if (device_.is_cpu()) throw GroupFault("the " + transport_.name() + " group was closed");
}

void Lockstep::compare(const Report& mine) const {
  const std::vector<Report> reports = transport_.all_gather_value(mine, device_);
  const auto made = std::ranges::find(reports, false, &Report::skipped);
  if (made == reports.end()) return;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Signature &first = reports[0].call, &call = reports[rank].call;
    if (reports[rank].skipped) throw GroupFault(describe_refusal(rank, made->call, reports[rank].error));
    if (!first.pairs_with(call)) throw GroupFault(describe_mismatch(0, first, rank, call));
  }
}

}  // namespace flashcomm
