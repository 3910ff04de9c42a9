// The plain-data description of a call, and of the route that serves it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace flashcomm {

enum class Op : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kMmAllReduce,
  kMmReduceScatter,
  kAllGatherMm,
  kAllReduceInPlace,
  kAllReduceNorm,
  kMmAllReduceNorm,
};
enum class Collective { kAllReduce, kReduceScatter, kAllGather };

// What an op is made of. Code asks for these traits, so that it need not name the ops that have them.
struct OpTraits {
  Op op;
  const char* name;
  Collective collective;
  bool matmul = false;  // before a sum, or after a gather
  bool norm = false;    // a residual and an RMS norm, after a sum
};

inline constexpr std::array kOpTraits = {
    OpTraits{.op = Op::kAllReduce, .name = "all_reduce", .collective = Collective::kAllReduce},
    OpTraits{.op = Op::kReduceScatter, .name = "reduce_scatter", .collective = Collective::kReduceScatter},
    OpTraits{.op = Op::kAllGather, .name = "all_gather", .collective = Collective::kAllGather},
    OpTraits{.op = Op::kMmAllReduce, .name = "mm_all_reduce", .collective = Collective::kAllReduce, .matmul = true},
    OpTraits{.op = Op::kMmReduceScatter,
             .name = "mm_reduce_scatter",
             .collective = Collective::kReduceScatter,
             .matmul = true},
    OpTraits{.op = Op::kAllGatherMm, .name = "all_gather_mm", .collective = Collective::kAllGather, .matmul = true},
    OpTraits{.op = Op::kAllReduceInPlace, .name = "all_reduce_", .collective = Collective::kAllReduce},
    OpTraits{.op = Op::kAllReduceNorm, .name = "all_reduce_norm", .collective = Collective::kAllReduce, .norm = true},
    OpTraits{.op = Op::kMmAllReduceNorm,
             .name = "mm_all_reduce_norm",
             .collective = Collective::kAllReduce,
             .matmul = true,
             .norm = true},
};

constexpr const OpTraits& traits_of(Op op) {
  return kOpTraits.at(static_cast<size_t>(op));
}

constexpr const char* name_of(Op op) {
  return traits_of(op).name;
}

constexpr bool has_matmul(Op op) {
  return traits_of(op).matmul;
}

constexpr bool has_norm(Op op) {
  return traits_of(op).norm;
}

constexpr bool all_reduces(Op op) {
  return traits_of(op).collective == Collective::kAllReduce;
}

constexpr bool scatters(Op op) {
  return traits_of(op).collective == Collective::kReduceScatter;
}

constexpr bool gathers(Op op) {
  return traits_of(op).collective == Collective::kAllGather;
}

enum class Fusion { kAuto, kOn, kOff };
enum class CommMode : uint8_t { kAuto, kAiv, kAiCpu, kCcu, kNone };
// The form in which partial results travel.
enum class Wire : uint8_t { kExact, kInt8 };

// The parsers take text as people type it, and throw std::invalid_argument for unknown text.
Op parse_op(std::string_view text);
Fusion parse_fusion(std::string_view text);
CommMode parse_comm_mode(std::string_view text);
Wire parse_wire(std::string_view text);

const char* name_of(CommMode mode);
const char* name_of(Wire wire);

// A call to a collective op. All ranks must choose one route, so a route may depend on any of this but `shard`.
struct Call {
  Op op = Op::kAllReduce;
  int64_t tokens = 0;          // T
  int64_t local_rows = 0;      // R; T in the all-reduces
  int64_t cols = 0;            // the length of the rows that travel: N in the reducing ops, K in all_gather_mm
  int64_t shard = 0;           // the dimension that is this rank's own: K in the reducing ops, N in all_gather_mm
  bool uneven_shards = false;  // shard_sizes was given, and its entries differ
  Fusion fusion = Fusion::kAuto;
  CommMode comm_mode = CommMode::kAuto;
  int64_t all_shards = 0;  // the sum of shard_sizes, if it was given
  int32_t chunks = 0;      // how many a fused c10d route should use, if a profile says
  Wire wire = Wire::kExact;
  bool deferred = false;          // the sum may still be on its way when the call returns; see Group::finish
  bool norm_is_compared = false;  // the caller knows that the residual and the norm's weight are the same on all ranks
};

struct Route {
  bool fused = false;
  const char* reason = "";
  CommMode comm_mode = CommMode::kNone;  // what a fused Ascend op is launched with
  Wire wire = Wire::kExact;
  const char* wire_reason = "";  // why the wire is exact, if int8 was asked for
};

// What all ranks of a call must agree on, in a form that can be sent to them.
struct Signature {
  Op op = Op::kAllReduce;
  CommMode comm_mode = CommMode::kNone;
  uint8_t chunks = 0;
  bool fused : 1 = false;
  bool deferred : 1 = false;
  bool bias : 1 = false;  // whether one is added to the sum
  Wire wire : 5 = Wire::kExact;
  uint32_t inputs = 0;  // a checksum of values that must be the same on all ranks
  int64_t tokens = 0;
  int64_t local_rows = 0;
  int64_t cols = 0;
  char dtype[16] = {};
  uint64_t number = 0;  // counts the group's calls, failed ones too

  bool operator==(const Signature&) const = default;
};

std::string describe(const Signature& call);
std::string describe_mismatch(int rank, const Signature& call, int peer, const Signature& of_peer);
// The calls are alike, but not the values that went into them. `where` is such as "calls 3 to 9".
std::string describe_other_inputs(int rank, int peer, const std::string& where);
// `rank` refused its arguments, or failed in some other way, with `error`, where its peers made `call`.
std::string describe_refusal(int rank, const Signature& call, const std::string& error);

}  // namespace flashcomm
