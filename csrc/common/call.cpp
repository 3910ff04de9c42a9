#include "common/call.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "common/settings.h"

namespace flashcomm {
namespace {

static_assert(std::ranges::all_of(kOpTraits, [](const OpTraits& row) { return &traits_of(row.op) == &row; }),
              "kOpTraits must be in the order of Op");

// In the order of their enums.
constexpr auto kOps = [] {
  std::array<const char*, kOpTraits.size()> names{};
  std::ranges::transform(kOpTraits, names.begin(), &OpTraits::name);
  return names;
}();
constexpr std::array kCommModes = {"auto", "aiv", "ai_cpu", "ccu", "none"};
constexpr std::array kWires = {"exact", "int8"};

}  // namespace

Op parse_op(std::string_view text) {
  return static_cast<Op>(parse_choice("op", text, kOps));
}

Fusion parse_fusion(std::string_view text) {
  return static_cast<Fusion>(parse_choice("fusion", text, kAutoOnOff));
}

CommMode parse_comm_mode(std::string_view text) {
  return static_cast<CommMode>(parse_choice("comm_mode", text, kCommModes));
}

Wire parse_wire(std::string_view text) {
  return static_cast<Wire>(parse_choice("wire", text, kWires));
}

const char* name_of(Wire wire) {
  return kWires.at(static_cast<size_t>(wire));
}

const char* name_of(CommMode mode) {
  return kCommModes.at(static_cast<size_t>(mode));
}

std::string describe(const Signature& call) {
  std::ostringstream out;
  out << name_of(call.op) << "(" << call.tokens << " rows, " << call.cols << " columns, " << call.dtype;
  if (call.local_rows != call.tokens) out << ", " << call.local_rows << " rows a rank";
  if (has_matmul(call.op) && !call.fused) out << ", unfused";
  if (call.comm_mode != CommMode::kNone) out << ", " << name_of(call.comm_mode);
  if (call.chunks > 0) out << ", " << int{call.chunks} << " chunks";
  if (call.wire != Wire::kExact) out << ", " << name_of(call.wire) << " on the wire";
  if (call.bias) out << ", with a bias";
  if (call.deferred) out << ", overlapped";
  out << ") as call " << call.number;
  return out.str();
}

std::string describe_mismatch(int rank, const Signature& call, int peer, const Signature& of_peer) {
  if (peer < rank) return describe_mismatch(peer, of_peer, rank, call);
  const std::string one = "rank " + std::to_string(rank), other = "rank " + std::to_string(peer);
  Signature but_for_inputs = of_peer;
  but_for_inputs.inputs = call.inputs;
  if (but_for_inputs == call) return describe_other_inputs(rank, peer, describe(call));
  return "ranks disagree: " + one + " called " + describe(call) + ", but " + other + " called " + describe(of_peer);
}

std::string describe_other_inputs(int rank, int peer, const std::string& where) {
  return "ranks disagree: the inputs of rank " + std::to_string(rank) + " and rank " + std::to_string(peer) +
         " differ in " + where + "; all need the same tokens, mask, cache length, bias, residual and norm";
}

std::string describe_refusal(int rank, const Signature& call, const std::string& error) {
  return "rank " + std::to_string(rank) + " raised an error instead of joining " + describe(call) + ": " + error;
}

}  // namespace flashcomm
