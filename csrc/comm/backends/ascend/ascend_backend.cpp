#include "comm/backends/ascend/ascend_backend.h"

#include <mutex>
#include <set>

#include "comm/backends/ascend/torch_npu.h"
#include "common/host.h"
#include "compute/local_mm.h"

namespace flashcomm {
namespace {

std::mutex process_mutex;
// Alive while some group of this process owns the AI CPU.
std::weak_ptr<void> ai_cpu_owner;

void warn_once(Op op, const char* what, const char* reason) {
  static std::set<std::pair<Op, const char*>> warned;
  if (const std::scoped_lock lock(process_mutex); !warned.emplace(op, reason).second) return;
  host().warn(c10::str(name_of(op), " ", what, ": ", reason));
}

ascend::Type type_of(const Operands& operands) {
  const at::ScalarType out = operands.out_type();
  if (out != at::kHalf && out != at::kBFloat16) return ascend::Type::kOther;
  return operands.quantized() ? ascend::Type::kInt8
         : out == at::kHalf   ? ascend::Type::kFloat16
                              : ascend::Type::kBFloat16;
}

// The arguments that only an int8 call has. torch_npu's queue holds their addresses, not the tensors, but its allocator
// reuses memory only in stream order, so they need not be kept alive.
struct Int8Arguments {
  c10::IValue x_scale, w_scale, out_type;
};

Int8Arguments for_sharded_op(const Operands& operands, int64_t rows) {
  if (!operands.quantized()) return {};
  return {pad_rows(operands.x_scale.unsqueeze(1), rows), operands.w_scale.unsqueeze(0), operands.out_type()};
}

// Here the type of the weight's scale selects that of the result.
Int8Arguments for_all_reduce(const Operands& operands) {
  if (!operands.quantized()) return {};
  return {operands.x_scale,
          operands.out_type() == at::kBFloat16 ? operands.w_scale.to(at::kBFloat16) : operands.w_scale,
          {}};
}

// The weight, or a copy of it if the fused op that the ranks have settled on cannot take its layout.
at::Tensor weight_for(const Call& call, const Route& route, const at::Tensor& w) {
  if (ascend::has_plain_strides(w) && (route.comm_mode == CommMode::kAiv || !ascend::is_nz(w))) return w;
  warn_once(call.op, "copies w at each call", "lay it out like the first weight of its shape, or set fusion to off");
  return ascend::is_nz(w) ? ascend::without_nz(w) : new_tensor(w.sizes(), w.options()).copy_(w);
}

c10::IValue mode_argument(const Route& route) {
  return route.comm_mode == CommMode::kNone ? c10::IValue() : c10::IValue(name_of(route.comm_mode));
}

}  // namespace

void AscendBackend::check_not_capturing() {
  TORCH_CHECK(!ascend::is_capturing(),
              "flashcomm: this group needs set-up, which cannot run during graph capture; call "
              "flashcomm.warmup(group) on all its ranks before the capture");
}

bool AscendBackend::is_capturing() const {
  return ascend::is_capturing();
}

AscendBackend::AscendBackend(const Transport& transport, at::Device device)
    : C10dBackend(transport, device),
      hccl_(ascend::as_hccl(*transport.c10d_backend())),
      platform_(ascend::local_platform()) {
  platform_.hccl_buffer_mb = ascend::own_buffer_mb(hccl_).value_or(platform_.hccl_buffer_mb);
}

void AscendBackend::connect(bool check_calls) {
  C10dBackend::connect(check_calls);
  ascend::hccl_comm_name(hccl_, device().index());
  const ascend::Location here = ascend::location_of(device().index());
  platform_.links = ascend::worst_link(transport().all_gather_value(here, device()), rank(),
                                       [&](int32_t other) { return ascend::link_between(here.device, other); });
  for (const ascend::Platform& theirs : transport().all_gather_value(platform_, device())) {
    platform_ = platform_.min_with(theirs);
  }
}

// On an A2 one group of a process may fuse on the AI CPU. Groups overlap, so this one gets it only if all its ranks
// can.
void AscendBackend::claim_ai_cpu() {
  if (claim_settled_ || platform_.chip != ascend::Chip::kA2) return;
  check_not_capturing();
  std::shared_ptr<void> claim;
  if (const std::scoped_lock lock(process_mutex); ai_cpu_owner.expired()) {
    ai_cpu_owner = claim = std::make_shared<char>();
  }
  const std::vector claims = transport().all_gather_value<int32_t>(claim != nullptr, device());
  if (std::ranges::count(claims, 0) == 0) ai_cpu_claim_ = std::move(claim);
  claim_settled_ = true;
}

void AscendBackend::warm_up() {
  claim_ai_cpu();
}

ascend::Request AscendBackend::request_for(const Call& call, const Operands& operands,
                                           const std::optional<Weights>& agreed) const {
  const at::Tensor& w = operands.w;
  const Weights weights = agreed ? *agreed : Weights{true, ascend::is_nz(w), ascend::has_plain_strides(w)};
  ascend::Request request{.platform = platform_,
                          .ranks = size(),
                          .call = call,
                          .type = type_of(operands),
                          .nz_weight = weights.are_nz,
                          .plain_strides = weights.have_plain_strides,
                          .transposed_weight = !w.is_contiguous(),
                          .ai_cpu_taken = claim_settled_ && !ai_cpu_claim_,
                          .all_reduce_mode = all_reduce_mode_};
  request.call.uneven_shards |= !weights.are_alike;
  return request;
}

std::optional<AscendBackend::Weights> AscendBackend::settled_weights(const Call& call, const Operands& operands) const {
  if (call.all_shards == 0) return std::nullopt;
  const std::scoped_lock lock(process_mutex);
  const auto found = settled_.find({traits_of(call.op).collective, call.cols, call.shard, type_of(operands)});
  return found == settled_.end() ? std::nullopt : std::optional(found->second);
}

// A rank cannot tell whether a peer's weight is the one that it had last time. Without `shard_sizes` they therefore
// ask each other at every call. With them only the layout is open, which a copy can put right, so they ask once.
AscendBackend::Weights AscendBackend::agree_on_weights(const Call& call, const Operands& operands,
                                                       Signature signature) {
  if (const std::optional<Weights> settled = settled_weights(call, operands)) return *settled;
  const Lockstep::Note mine{call.shard, ascend::is_nz(operands.w), ascend::has_plain_strides(operands.w)};
  signature.fused = true;
  const std::vector<Lockstep::Note> notes = lockstep().exchange(signature, mine, is_capturing());
  if (notes.empty()) return {.are_alike = false};
  Weights weights;
  for (const auto& [shard, is_nz, has_plain_strides] : notes) {
    weights.are_alike &= shard == notes[0][0] && is_nz == notes[0][1];
    weights.are_nz |= is_nz != 0;
    weights.have_plain_strides &= has_plain_strides != 0;
  }
  if (call.all_shards > 0) {
    const std::scoped_lock lock(process_mutex);
    settled_[{traits_of(call.op).collective, call.cols, call.shard, type_of(operands)}] = weights;
  }
  return weights;
}

Route AscendBackend::choose_route(const Call& call, const Operands& operands) const {
  return ascend::decide(request_for(call, operands, settled_weights(call, operands))).route;
}

// vllm-ascend's int8_all_reduce.py (0.35.0rc1) gained on an A2, and lost at every size on an A3.
const char* AscendBackend::wire_obstacle(const Call& call, const Operands& operands) const {
  if (platform_.chip != ascend::Chip::kA2) return "only an A2's links are known to be slow enough for it to gain";
  return C10dBackend::wire_obstacle(call, operands);
}

Route AscendBackend::commit_route(const Call& call, const Operands& operands, const Signature& signature) {
  if (!has_matmul(call.op) || call.fusion == Fusion::kOff) return route(call, operands);
  std::optional<Weights> agreed;
  if (size() > 1 && ascend::may_fuse(request_for(call, operands, agreed)))
    agreed = agree_on_weights(call, operands, signature);
  ascend::Decision decision = ascend::decide(request_for(call, operands, agreed));
  if (!claim_settled_ && ascend::needs_ai_cpu(platform_.chip, decision.route)) {
    claim_ai_cpu();
    decision = ascend::decide(request_for(call, operands, agreed));
  }
  if (decision.refused) warn_once(call.op, "runs as a matmul and a collective", decision.route.reason);
  if (decision.route.fused && all_reduces(call.op)) all_reduce_mode_ = decision.route.comm_mode;
  return decision.route;
}

// The vendor's ops add a bias on every rank, before the sum, where they take one at all. Ours is added afterwards.
at::Tensor AscendBackend::fused_reduce(const Call& call, const Route& route, const Operands& operands) {
  const std::string hcom = ascend::hccl_comm_name(hccl_, device().index());
  const at::Tensor w = weight_for(call, route, operands.w);
  const int64_t padded_rows = size() * call.local_rows;
  const Int8Arguments int8 = scatters(call.op) ? for_sharded_op(operands, padded_rows) : for_all_reduce(operands);
  const std::vector<c10::IValue> results =
      scatters(call.op) ? ascend::call("npu::npu_mm_reduce_scatter_base", {{"input", pad_rows(operands.x, padded_rows)},
                                                                           {"x2", w},
                                                                           {"hcom", hcom},
                                                                           {"world_size", size()},
                                                                           {"x1_scale", int8.x_scale},
                                                                           {"x2_scale", int8.w_scale},
                                                                           {"output_dtype", int8.out_type},
                                                                           {"comm_mode", mode_argument(route)}})
                        : ascend::call("npu::npu_mm_all_reduce_base", {{"x1", operands.x.contiguous()},
                                                                       {"pertoken_scale", int8.x_scale},
                                                                       {"dequant_scale", int8.w_scale},
                                                                       {"x2", w},
                                                                       {"hcom", hcom},
                                                                       {"comm_mode", mode_argument(route)}});
  at::Tensor out = results.front().toTensor();
  add_bias(call, out, operands.bias);
  return out;
}

at::Tensor AscendBackend::fused_gather(const Call& call, const Route& route, const Operands& operands) {
  const Int8Arguments int8 = for_sharded_op(operands, call.local_rows);
  const at::Tensor w = weight_for(call, route, operands.w);
  const bool gather_output = route.comm_mode == CommMode::kAiv;  // unused here, but aiv requires it
  const std::vector<c10::IValue> results =
      ascend::call("npu::npu_all_gather_base_mm", {{"input", operands.x.contiguous()},
                                                   {"x2", w},
                                                   {"hcom", ascend::hccl_comm_name(hccl_, device().index())},
                                                   {"world_size", size()},
                                                   {"x1_scale", int8.x_scale},
                                                   {"x2_scale", int8.w_scale},
                                                   {"output_dtype", int8.out_type},
                                                   {"gather_output", gather_output},
                                                   {"comm_mode", mode_argument(route)}});
  at::Tensor out = first_rows(results.front().toTensor(), call.tokens);
  add_bias(call, out, operands.bias);
  return out;
}

}  // namespace flashcomm
