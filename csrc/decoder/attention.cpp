#include "decoder/attention.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace flashcomm::decoder {

AttentionPass::AttentionPass(const Attention& heads, const LayerInputs& inputs, const Positions& all, Masks& masks,
                             Host& host, int64_t layer)
    : heads_(heads), inputs_(inputs), all_(all), masks_(masks), host_(host), layer_(layer) {
  const at::Tensor &cos = inputs.cos, &sin = inputs.sin, &mask = inputs.mask;
  const at::Device device = heads.in.w.device();
  const auto fits = [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; };
  TORCH_CHECK_VALUE(cos.device() == device && sin.device() == device && cos.dim() == 3 && sin.sizes() == cos.sizes() &&
                        fits(cos.size(0), all.batch) && cos.size(1) == all.end && cos.size(2) <= heads.width &&
                        cos.size(2) % 2 == 0,
                    "there are ", all.batch, " x ", all.end, " tokens with heads of ", heads.width,
                    ", which does not fit position embeddings of ", cos.sizes());
  TORCH_CHECK_VALUE(!mask.defined() || (mask.device() == device && mask.dim() == 4 && fits(mask.size(0), all.batch) &&
                                        mask.size(1) == 1 && fits(mask.size(2), all.end)),
                    "there are ", all.batch, " x ", all.end, " tokens on ", device,
                    ", which does not fit an attention mask of ", mask.sizes(), " on ", mask.device());
}

bool AttentionPass::allows_parts(int64_t parts) const {
  const bool appends = inputs_.memory == Memory::kHostAppending && !inputs_.cos.is_cpu();
  return (appends || inputs_.memory == Memory::kNone || inputs_.memory == Memory::kSlots) &&
         masks_.allows_parts(inputs_.mask, parts);
}

void AttentionPass::check_mask(int64_t keys) const {
  TORCH_CHECK_VALUE(!inputs_.mask.defined() || inputs_.mask.size(3) == keys, "the attention mask is ",
                    inputs_.mask.sizes(), ", but with the cache there are ", keys, " keys");
}

kernels::Output AttentionPass::Rows::at(int64_t sequence, int64_t head, int64_t position) const {
  // Slots that are still empty have no data pointer, but they have their buffer.
  const kernels::Output rows{tensor.storage().mutable_data(), tensor.stride(2), cpu::dtype_of(tensor)};
  return rows.from(first + position, tensor.storage_offset() + sequence * tensor.stride(0) + head * tensor.stride(1));
}

at::Tensor AttentionPass::mix_on_cpu(const at::Tensor& projected, const Positions& part) {
  if (inputs_.memory == Memory::kSlots) {
    const auto& [keys, values] = inputs_.slots;
    const int64_t past = keys.size(2), first = inputs_.window > 0 ? std::max<int64_t>(past - inputs_.window, 0) : 0;
    const at::Tensor queries = split_heads(projected, part, {keys, past}, {values, past});
    return attend(queries, projected, part, {keys, first}, {values, first}, past - first + all_.end);
  }
  const at::ScalarType type = projected.scalar_type();
  const std::array sizes{all_.batch, heads_.kv_heads(), all_.end, heads_.width};
  if (part.begin == 0) held_ = {cpu::empty(sizes, type), cpu::empty(sizes, type)};
  const at::Tensor queries = split_heads(projected, part, {held_.keys, 0}, {held_.values, 0});
  if (inputs_.memory != Memory::kNone) {
    held_ = host_.update_cache(layer_, held_);
    for (at::Tensor* each : {&held_.keys, &held_.values}) {
      TORCH_CHECK_VALUE(each->is_cpu() && each->sizes().equals({sizes[0], sizes[1], held_.keys.size(2), sizes[3]}),
                        "the cache gave ", each->sizes(), " on ", each->device(), " for keys and values of ",
                        at::IntArrayRef(sizes));
      *each = cpu::with_dense_rows(each->to(type));
    }
  }
  return attend(queries, projected, part, {held_.keys, 0}, {held_.values, 0}, held_.keys.size(2));
}

// Norms and rotates a part's heads. Its keys and values go to their places, and its queries are returned.
at::Tensor AttentionPass::split_heads(const at::Tensor& projected, const Positions& part, Rows keys,
                                      Rows values) const {
  const at::ScalarType type = projected.scalar_type();
  const int64_t width = heads_.width, kv_heads = heads_.kv_heads(), first_key = heads_.first_key_column();
  const auto dense = [&](const at::Tensor& x) { return (x.scalar_type() == type ? x : x.to(type)).contiguous(); };
  const at::Tensor cos = dense(inputs_.cos), sin = dense(inputs_.sin);
  at::Tensor queries = cpu::empty({part.rows(), heads_.heads() * width}, type);
  at::parallel_for(0, part.rows(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t sequence = row / part.length(), position = part.begin + row % part.length();
      const int64_t angle = (sequence % cos.size(0) * all_.end + position) * cos.size(2);
      const kernels::Input in = cpu::input_of(projected).from(row, 0);
      const auto rotate = [&](int64_t column, int64_t step, int64_t count, const RmsNorm& norm, void* to,
                              int64_t apart) {
        kernels::best().rotate({{in.from(0, column).data, step, in.dtype},
                                {to, apart, in.dtype},
                                count,
                                width,
                                cos.size(2),
                                cpu::element_of(cos, angle),
                                cpu::element_of(sin, angle),
                                cpu::element_of(norm.weight),
                                static_cast<float>(norm.eps),
                                static_cast<float>(norm.offset)});
      };
      rotate(heads_.first_query * heads_.query_step(), heads_.query_step(), heads_.heads(), heads_.query_norm,
             cpu::output_of(queries).from(row, 0).data, width);
      rotate(first_key, width, kv_heads, heads_.key_norm, keys.at(sequence, 0, position).data, keys.tensor.stride(1));
      for (int64_t head = 0; head < kv_heads; ++head) {
        std::memcpy(values.at(sequence, head, position).data, in.from(0, first_key + (kv_heads + head) * width).data,
                    width * size_of(in.dtype));
      }
    }
  });
  return queries;
}

// A task is some tokens of one sequence, for the heads that share a KV head. Threads take the tasks by turns, since
// later tokens see more keys. Only threads that would have none split the heads, and read the same keys.
at::Tensor AttentionPass::attend(const at::Tensor& queries, const at::Tensor& projected, const Positions& part,
                                 Rows keys, Rows values, int64_t count) const {
  check_mask(count);
  at::Tensor out = cpu::empty(queries.sizes(), queries.scalar_type());
  if (out.numel() == 0) return out;
  const at::Tensor& mask = inputs_.mask;
  const kernels::KeySpan* spans = masks_.spans(mask, count);
  const int64_t width = heads_.width, kv_heads = heads_.kv_heads(), group = std::ranges::max(heads_.served);
  const int64_t tokens = std::max<int64_t>(kernels::kAttendRows / group, 1), tiles = ceil_div(part.length(), tokens);
  const int64_t threads = count * queries.numel() < (int64_t{1} << 15) ? 1 : at::get_num_threads();
  const int64_t splits = std::clamp<int64_t>(threads / (part.batch * kv_heads * tiles), 1, group);
  const int64_t tasks = part.batch * kv_heads * tiles * splits;

  const auto run = [&](int64_t task) {
    const int64_t split = task % splits, first = task / splits % tiles * tokens;
    const int64_t kv_head = task / splits / tiles % kv_heads, sequence = task / splits / tiles / kv_heads;
    const int64_t served = heads_.served[kv_head], skipped = split * served / splits;
    const int64_t head = std::reduce(heads_.served.begin(), heads_.served.begin() + kv_head, skipped);
    const int64_t row = sequence * part.length() + first, position = part.begin + first;
    const auto input = [&](const Rows& rows) {
      const kernels::Output place = rows.at(sequence, kv_head, 0);
      return kernels::Input{place.data, place.stride, place.dtype};
    };
    kernels::Attend args{.query = cpu::input_of(queries).from(row, head * width),
                         .keys = input(keys),
                         .values = input(values),
                         .out = cpu::output_of(out).from(row, head * width),
                         .spans = spans + sequence * all_.end + position,
                         .tokens = std::min(tokens, part.length() - first),
                         .heads = (split + 1) * served / splits - skipped,
                         .width = width,
                         .scale = static_cast<float>(heads_.scale),
                         .soft_cap = static_cast<float>(heads_.soft_cap)};
    if (mask.defined()) {
      const Dtype dtype = mask.scalar_type() == at::kBool ? Dtype::kInt8 : cpu::dtype_of(mask);
      args.mask = kernels::Input{mask.const_data_ptr(), mask.size(2) > 1 ? mask.stride(2) : 0, dtype}.from(
          position, sequence % mask.size(0) * mask.stride(0));
    }
    if (heads_.gated) args.gate = cpu::input_of(projected).from(row, (2 * (heads_.first_query + head) + 1) * width);
    kernels::best().attend(args, cpu::scratch(kernels::attend_scratch_bytes(args.tokens * args.heads, width)));
  };
  at::parallel_for(0, std::min(threads, tasks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) {
      for (int64_t task = thread; task < tasks; task += threads) run(task);
    }
  });
  return out;
}

}  // namespace flashcomm::decoder
