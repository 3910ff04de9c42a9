#include "backends/c10d/call_check.h"

#include <algorithm>
#include <utility>

#include "common/fault.h"

namespace flashcomm {

void CallCheck::begin(const Signature& signature) {
  for (const auto& reports : std::exchange(unread_, {})) compare(reports());
  compare(transport_.share(Report{signature}, device_)());
}

void CallCheck::skip(uint64_t number) {
  unread_.push_back(transport_.share(Report{{.number = number}, true}, device_));
}

void CallCheck::compare(const std::vector<Report>& reports) {
  const auto made = std::ranges::find(reports, false, &Report::skipped);
  if (made == reports.end()) return;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Signature &first = reports[0].call, &call = reports[rank].call;
    if (reports[rank].skipped) throw GroupFault(describe_refusal(rank, made->call));
    if (!first.pairs_with(call)) throw GroupFault(describe_mismatch(first, rank, call));
  }
}

}  // namespace flashcomm
