#include "backends/c10d/call_check.h"

#include <algorithm>

#include "common/fault.h"

namespace flashcomm {

void CallCheck::compare(const Report& mine) const {
  const std::vector<Report> reports = transport_.all_gather_value(mine, device_);
  const auto made = std::ranges::find(reports, false, &Report::skipped);
  if (made == reports.end()) return;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Signature &first = reports[0].call, &call = reports[rank].call;
    if (reports[rank].skipped) throw GroupFault(describe_refusal(rank, made->call));
    if (!first.pairs_with(call)) throw GroupFault(describe_mismatch(first, rank, call));
  }
}

}  // namespace flashcomm
