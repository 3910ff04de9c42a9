#include "decoder/decoder.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>

#include <cstring>

#include "comm/group/registry.h"
#include "compute/block_cache.h"
#include "compute/halves.h"
#include "decoder/attention.h"
#include "decoder/delta.h"
#include "decoder/mixture.h"
#include "decoder/ranks.h"

namespace flashcomm::decoder {
namespace {

// A pass of more tokens is not worth keeping tensors for.
constexpr int64_t kMaxRecycledRows = 64;
// With hidden states of this size, scratch that the next step cannot use is given back to the system.
constexpr size_t kLargeBytes = size_t{8} << 20;

// Some tokens' residual stream, between two blocks.
struct Part {
  Positions positions;
  at::Tensor residual;
  // The last block's result, if that has yet to be added.
  at::Tensor sum = {};
  const Block* summed = nullptr;
  bool is_on_its_way = false;
  at::Tensor normed = {};  // or the next block's input, if it came with the sum
};

class Pass {
 public:
  Pass(const at::Tensor& rows, const Schedule& schedule, Group* group, Masks& masks, Host& host)
      : schedule_(schedule),
        all_{schedule.batch, 0, schedule.length},
        ranks_(group, schedule, rows.scalar_type()),
        masks_(masks),
        host_(host),
        parts_{Part{all_, rows}} {
    masks.begin_pass(all_);
  }

  void run_layer(int64_t index, const Layer& layer, const LayerInputs& inputs, const Block* next) {
    const Block &mixer = layer.mixer, &second = layer.feed_forward;
    if (std::holds_alternative<Foreign>(mixer.body) || inputs.memory == Memory::kForeign) {
      run_foreign(mixer, index, true);
    } else if (!inputs.sequences.empty()) {
      run_sequences_apart(index, layer, inputs.sequences);
    } else if (const auto* heads = std::get_if<Attention>(&mixer.body)) {
      AttentionPass attention(*heads, inputs, all_, masks_, host_, index);
      cut_into(schedule_.parts > 1 && attention.allows_parts(schedule_.parts) ? schedule_.parts : 1);
      run_block(mixer, *heads, &second,
                [&](const at::Tensor& x, const Positions& part) { return attention.mix(x, part); });
    } else {
      const auto& delta = std::get<GatedDelta>(mixer.body);
      const DeltaPass rule(delta, inputs, all_);
      cut_into(schedule_.parts);
      run_block(mixer, delta, &second, [&](const at::Tensor& x, const Positions& part) { return rule.mix(x, part); });
    }

    if (const auto* mlp = std::get_if<GatedMlp>(&second.body)) {
      cut_into(schedule_.parts);
      run_block(second, *mlp, next,
                [&](const at::Tensor& x, const Positions&) { return local_gate(x, mlp->activation); });
    } else if (const auto* mixture = std::get_if<Mixture>(&second.body)) {
      run_whole(second, [&](const at::Tensor& x) { return run_mixture(*mixture, x, all_.rows(), ranks_); });
    } else {
      run_foreign(second, index, false);
    }
  }

  // The stream for all tokens, with every sum added.
  at::Tensor result() {
    cut_into(1);
    return settled(parts_[0]);
  }

 private:
  // A block of two matmuls, between which `mix` runs.
  template <typename Body, typename Mix>
  void run_block(const Block& block, const Body& body, const Block* next, const Mix& mix) {
    const bool is_deferred = parts_.size() > 1;
    const bool adds_plainly = !block.after.defined() && block.multiplier == 1;
    for (Part& part : parts_) {
      const at::Tensor inner =
          mix(ranks_.project(enter(block, body.in.input_options(), part), body.in), part.positions);
      if (!is_deferred && adds_plainly && next != nullptr && !next->before.bias.defined() &&
          ranks_.fuses_norms(inner)) {
        Results results = ranks_.reduce_and_norm(inner, body.out, next->before.after_adding(part.residual));
        part = {.positions = part.positions, .residual = std::move(results.residual), .normed = std::move(results.out)};
      } else {
        part = {part.positions, part.residual, ranks_.reduce(inner, body.out, is_deferred), &block, is_deferred};
      }
    }
  }

  // The sequences share a mixer's matmuls. Between those, each is mixed by itself.
  void run_sequences_apart(int64_t index, const Layer& layer, std::span<const LayerInputs> sequences) {
    const Positions one{1, 0, 1};
    const auto run = [&](const auto& body, const auto& pass_of) {
      run_block(layer.mixer, body, &layer.feed_forward, [&](const at::Tensor& x, const Positions&) {
        at::Tensor out = cpu::empty({x.size(0), body.out.in_features}, x.scalar_type());
        for (int64_t row = 0; row < x.size(0); ++row) {
          const at::Tensor mixed = pass_of(sequences[row]).mix(x.narrow(0, row, 1), one);
          if (out.numel() == 0) continue;
          std::memcpy(cpu::output_of(out).from(row, 0).data, mixed.const_data_ptr(), mixed.nbytes());
        }
        return out;
      });
    };
    if (const auto* heads = std::get_if<Attention>(&layer.mixer.body)) {
      return run(*heads, [&](const LayerInputs& own) { return AttentionPass(*heads, own, one, masks_, host_, index); });
    }
    const auto& delta = std::get<GatedDelta>(layer.mixer.body);
    run(delta, [&](const LayerInputs& own) { return DeltaPass(delta, own, one); });
  }

  // A block that takes all tokens at once, and returns its sum.
  void run_whole(const Block& block, c10::function_ref<at::Tensor(const at::Tensor&)> body) {
    cut_into(1);
    Part& part = parts_[0];
    const at::Tensor x = enter(block, {}, part).values;
    if (x.is_cpu() && x.nbytes() >= kLargeBytes) cpu::release_spare_blocks();
    part = {all_, part.residual, body(x), &block};
  }

  void run_foreign(const Block& block, int64_t layer, bool is_mixer) {
    run_whole(block, [&](const at::Tensor& x) {
      const at::Tensor shaped = ranks_.shards_tokens() ? x : x.view({all_.batch, all_.end, x.size(1)});
      const at::Tensor sum = host_.call_block(layer, is_mixer, shaped);
      TORCH_CHECK_VALUE(sum.sizes() == shaped.sizes() && sum.device() == x.device(), "a block gave ", sum.sizes(),
                        " for hidden states of ", shaped.sizes());
      return sum.to(x.scalar_type()).contiguous().view(x.sizes());
    });
  }

  // What the last block adds to a part.
  at::Tensor take_sum(Part& part) const {
    at::Tensor sum = std::exchange(part.sum, {});
    if (part.is_on_its_way) ranks_.finish(sum);
    const Block& block = *part.summed;
    if (block.after.defined()) sum = local_norm(sum, block.after.alone(), {.bias = block.after.bias}).values;
    return block.multiplier == 1 ? sum : sum.mul_(block.multiplier);
  }

  // Adds the last block's sum to the stream, and norms that for `block`, in one kernel.
  Normed enter(const Block& block, NormOptions options, Part& part) const {
    if (part.normed.defined()) return {std::exchange(part.normed, {})};
    options.bias = block.before.bias.defined() ? block.before.bias.to(part.residual.scalar_type()) : at::Tensor();
    const at::Tensor sum = part.sum.defined() ? take_sum(part) : at::Tensor();
    Normed normed = local_norm(part.residual, block.before.after_adding(sum), options);
    part.residual = normed.residual;
    return normed;
  }

  at::Tensor settled(Part& part) const {
    if (!part.sum.defined()) return part.residual;
    const at::Tensor sum = take_sum(part);
    if (!sum.is_cpu()) return sum.add_(part.residual);
    const cpu::Recycler::Scope may_reach_the_caller(nullptr);
    at::Tensor total = cpu::empty(sum.sizes(), sum.scalar_type());
    cpu::sum({.first_part = cpu::input_of(part.residual),
              .parts = 2,
              .out = cpu::output_of(total),
              .rows = sum.size(0),
              .cols = sum.size(1),
              .own_part = 1,
              .own = cpu::input_of(sum)});
    return total;
  }

  // From one part to the schedule's number, or back.
  void cut_into(int64_t count) {
    if (std::ssize(parts_) == count) return;
    const int64_t hidden = parts_[0].residual.size(1);
    std::vector<at::Tensor> pieces;
    for (Part& part : parts_) pieces.push_back(settled(part).view({all_.batch, part.positions.length(), hidden}));
    const at::Tensor whole = pieces.size() > 1 ? at::cat(pieces, 1) : pieces[0];
    parts_.clear();
    for (int64_t index = 0; index < count; ++index) {
      const Positions part{all_.batch, part_start(index, count, all_.end), part_start(index + 1, count, all_.end)};
      parts_.push_back({part, whole.slice(1, part.begin, part.end).contiguous().view({part.rows(), hidden})});
    }
  }

  const Schedule& schedule_;
  const Positions all_;
  const Ranks ranks_;
  Masks& masks_;
  Host& host_;
  c10::SmallVector<Part, 4> parts_;
};

// The host's code runs under the dispatch keys that it had, and not under the decoder's.
class HostAsItWas final : public Host {
 public:
  explicit HostAsItWas(Host& host) : host_(host) {}

  at::Tensor call_block(int64_t layer, bool is_mixer, const at::Tensor& normed) override {
    const c10::impl::ForceDispatchKeyGuard as_it_was(keys_);
    return host_.call_block(layer, is_mixer, normed);
  }

  KeysValues update_cache(int64_t layer, const KeysValues& fresh) override {
    const c10::impl::ForceDispatchKeyGuard as_it_was(keys_);
    return host_.update_cache(layer, fresh);
  }

 private:
  Host& host_;
  const c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
};

void check_states(const at::Tensor& x, const at::Tensor& weight) {
  TORCH_CHECK_VALUE(
      x.device() == weight.device() && x.scalar_type() == weight.scalar_type() && x.size(-1) == weight.numel(),
      "the hidden states are ", x.sizes(), ", which does not fit a norm of ", weight.sizes());
}

bool calls_host(const Layer& layer, const LayerInputs& inputs) {
  return std::holds_alternative<Foreign>(layer.mixer.body) ||
         std::holds_alternative<Foreign>(layer.feed_forward.body) ||
         (inputs.memory != Memory::kNone && inputs.memory != Memory::kSlots);
}

}  // namespace

Decoder::Decoder(std::vector<std::optional<Layer>> layers, RmsNorm last_norm, std::string group)
    : layers_(std::move(layers)), last_norm_(std::move(last_norm)), group_(std::move(group)) {}

at::Tensor Decoder::norm(const at::Tensor& x) const {
  check_states(x, last_norm_.weight);
  return local_norm(x, last_norm_.alone(), {.bias = last_norm_.bias}).values;
}

const Layer& Decoder::layer(int64_t index) const {
  const std::optional<Layer>& found = layers_.at(index);
  if (!found) throw std::logic_error("the decoder was asked to run a layer that it has no description of");
  return *found;
}

at::Tensor Decoder::run(const at::Tensor& x, int64_t first, std::span<const LayerInputs> inputs,
                        const Schedule& schedule, Host& host) {
  RECORD_USER_SCOPE("flashcomm::_decoder");
  const at::Tensor& weight = layer(first).mixer.before.weight;
  const int64_t count = std::ssize(inputs), hidden = weight.numel(), rows = x.numel() / hidden;
  check_states(x, weight);
  TORCH_CHECK_VALUE((schedule.fc1_tokens > 0 ? schedule.fc1_tokens : rows) == schedule.batch * schedule.length,
                    "the hidden states are ", x.sizes(), ", but the pass has ", schedule.batch, " x ", schedule.length,
                    " tokens");
  bool recycles = x.is_cpu() && rows <= kMaxRecycledRows;
  for (int64_t i = 0; i < count; ++i) recycles = recycles && !calls_host(layer(first + i), inputs[i]);

  HostAsItWas caller(host);
  const c10::DeviceGuard on_device(x.device());
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const cpu::Recycler::Scope recycling(recycles ? &recycler_ : nullptr);
  at::Tensor out;
  const auto run_on = [&](Group* group) {
    Pass pass(x.contiguous().view({rows, hidden}), schedule, group, masks_, caller);
    for (int64_t i = 0; i < count; ++i) {
      pass.run_layer(first + i, layer(first + i), inputs[i], i + 1 < count ? &layer(first + i + 1).mixer : nullptr);
    }
    out = pass.result();
  };
  group_.empty() ? run_on(nullptr) : with_group(group_, x.device(), [&](Group& group) { run_on(&group); });
  // The last norm and the head take their memory elsewhere.
  if (x.is_cpu() && x.nbytes() >= kLargeBytes) cpu::release_spare_blocks();
  return out.view(x.sizes());
}

}  // namespace flashcomm::decoder
