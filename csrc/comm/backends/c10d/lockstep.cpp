#include "comm/backends/c10d/lockstep.h"

#include <algorithm>
#include <cstring>

#include "comm/transport/fault_board.h"
#include "common/digest.h"
#include "common/fault.h"

namespace flashcomm {

void Lockstep::Digest::add(const Signature& call) {
  ++calls;
  value = digest_of_bytes(&call, sizeof call, value);
}

void Lockstep::begin(const Signature& signature, bool compare_now, bool is_captured) {
  FaultBoard* board = transport_.board();
  // An accelerator's waits do not watch the board, so a comparison of each call takes its place.
  if (board != nullptr && (transport_.is_dedicated() || !compare_now || !compares_each_call())) board->begin(signature);
  if (compare_now) {
    compare({signature});
  } else if (is_captured) {
    captured_.add(signature);
  } else if (comparison_ == Comparison::kAtIntervals) {
    launched_.add(signature);
    if (history_.size() < kInterval) history_.push_back(signature);
  }
  started_before_call_ = transport_.started();
}

std::vector<Lockstep::Note> Lockstep::exchange(const Signature& signature, const Note& mine, bool is_captured) {
  const Report report{.call = signature, .note = mine};
  std::vector<Report> reports;
  // Under a comparison of each call, a peer that has no note to give waits in that comparison.
  if (FaultBoard* board = transport_.board(); board != nullptr && (is_captured || !compares_each_call())) {
    board->begin(signature);
    const auto* bytes = reinterpret_cast<const uint8_t*>(&report);
    for (const std::vector<uint8_t>& theirs : board->all_gather({bytes, bytes + sizeof report})) {
      std::memcpy(&reports.emplace_back(), theirs.data(), sizeof report);
    }
    compare_calls(reports);
  } else if (!is_captured) {
    reports = compare(report);
  }
  std::vector<Note> notes(reports.size());
  std::ranges::transform(reports, notes.begin(), &Report::note);
  return notes;
}

void Lockstep::skip(uint64_t number, const std::string& error, bool may_wait) {
  if (FaultBoard* board = transport_.board()) board->skip(number, error);
  if (!may_wait || !compares_each_call()) return;
  Report mine{.call = {.number = number}, .skipped = true};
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

std::vector<Lockstep::Report> Lockstep::compare(Report mine) {
  mine.launched = std::exchange(launched_, {});
  mine.captured = std::exchange(captured_, {});
  std::vector<Report> reports = transport_.all_gather_value(mine, device_);
  for (int rank = 1; rank < std::ssize(reports); ++rank) {
    const Report &first = reports[0], &other = reports[rank];
    if (other.launched != first.launched) throw GroupFault(first_difference(rank));
    // A capture may have failed midway on one rank. If it is replayed all the same, the others wait for that rank.
    if (other.captured.calls == first.captured.calls && other.captured != first.captured) {
      throw GroupFault(c10::str("ranks disagree: rank 0 and rank ", rank, " captured different calls in their graphs"));
    }
  }
  compare_calls(reports);
  history_.clear();
  is_asked_for_ = false;
  return reports;
}

void Lockstep::compare_calls(const std::vector<Report>& reports) const {
  const auto made = std::ranges::find(reports, false, &Report::skipped);
  if (made == reports.end()) return;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Signature& first = reports[0].call;
    Signature call = reports[rank].call;
    if (reports[rank].skipped) throw GroupFault(describe_refusal(rank, made->call, reports[rank].error));
    if (call == first) continue;
    call.inputs = first.inputs;
    if (history_.empty() || call != first) throw GroupFault(describe_mismatch(0, first, rank, reports[rank].call));
    throw GroupFault(describe_other_inputs(0, rank, c10::str("calls ", history_.front().number, " to ", call.number)));
  }
}

// Collective, once the digests of rank 0 and `rank` are known to differ.
std::string Lockstep::first_difference(int rank) const {
  std::array<Signature, kInterval> mine{};
  std::ranges::copy(history_, mine.begin());
  const auto histories = transport_.all_gather_value(mine, device_);
  const auto [first, other] = std::ranges::mismatch(histories[0], histories[rank]);
  const bool is_known = first != histories[0].end() && first->number > 0 && other->number > 0;
  return (is_known ? describe_mismatch(0, *first, rank, *other)
                   : c10::str("ranks disagree: rank 0 and rank ", rank, " have made different calls")) +
         "; discard the results since then, or set FLASHCOMM_CHECK=1 to stop at such a call";
}

}  // namespace flashcomm
