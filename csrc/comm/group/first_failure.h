#pragma once

#include <string>

#include "comm/group/rendezvous.h"

namespace flashcomm {

// Runs `step` on every rank. Returns the first rank's `Error`, on all of them, or nothing.
template <typename Error, typename Step>
std::string first_failure(Rendezvous& ranks, const Step& step) {
  FixedString mine;
  try {
    step();
  } catch (const Error& error) {
    mine = FixedString("rank " + std::to_string(ranks.transport().rank()) + " " + error.what());
  }
  for (const FixedString& failure : ranks.all_gather_value(mine)) {
    if (!failure.str().empty()) return failure.str();
  }
  return {};
}

}  // namespace flashcomm
