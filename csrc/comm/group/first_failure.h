#pragma once

#include <string>
#include <system_error>
#include <type_traits>

#include "comm/group/rendezvous.h"

namespace flashcomm {

// What went wrong in a step of set-up, as all ranks know it.
struct Failure {
  std::string text = {};  // empty if nothing did
  bool lacks_descriptors = false;

  explicit operator bool() const { return !text.empty(); }
};

// Runs `step` on every rank. Returns the first rank's `Error`, on all of them, or nothing.
template <typename Error, typename Step>
Failure first_failure(Rendezvous& ranks, const Step& step) {
  struct Report {
    FixedString text = {};
    bool lacks_descriptors = false;
  } mine;
  try {
    step();
  } catch (const Error& error) {
    mine.text = FixedString("rank " + std::to_string(ranks.transport().rank()) + " " + error.what());
    if constexpr (std::is_same_v<Error, std::system_error>) {
      mine.lacks_descriptors = error.code() == std::errc::too_many_files_open;
    }
  }
  for (const Report& report : ranks.all_gather_value(mine)) {
    if (!report.text.str().empty()) return {report.text.str(), report.lacks_descriptors};
  }
  return {};
}

}  // namespace flashcomm
