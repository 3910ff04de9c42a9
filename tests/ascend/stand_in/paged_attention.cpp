// What vllm-ascend's attention layer calls: the rotation by a table, the store into a paged cache, and attention.
#include <cmath>
#include <span>

#include "aclnn.h"
#include "matmul.h"
#include "reductions.h"

namespace stand_in {
namespace {

// An argument that matters only to a form that is not implemented, or an output that vllm-ascend does not read.
using Unread = const void*;

constexpr int64_t kNoMask = 0;
constexpr int64_t kCausalFromBottomRight = 3;

// x is [tokens, heads * head_size]. A row of the table has the cosines, then the sines, for one position.
void rotate_halves(const Tensor& positions, const Tensor& x, const Tensor& table, int64_t head_size,
                   const Tensor& out) {
  const int64_t half = table.size(1) / 2;
  const int64_t width = x.size(1);
  const Values where = positions.read();
  Values values = x.read();
  for (int64_t token = 0; token < x.size(0); ++token) {
    const Values turn = table.select(0, std::llrint(where.at(token))).read();
    for (int64_t head = token * width; head < (token + 1) * width; head += head_size) {
      for (int64_t i = 0; i < half; ++i) {
        const double a = values[head + i];
        const double b = values[head + half + i];
        values[head + i] = a * turn[i] - b * turn[half + i];
        values[head + half + i] = b * turn[i] + a * turn[half + i];
      }
    }
  }
  out.write(values);
}

// The cache is [blocks, block_size, heads, head_size]. A negative slot marks a token of padding.
void store(const Tensor& x, const Tensor& slots, const Tensor& cache) {
  int64_t token = 0;
  for (const double value : slots.read()) {
    const int64_t slot = std::llrint(value);
    if (slot >= 0) cache.select(0, slot / cache.size(1)).select(0, slot % cache.size(1)).copy_from(x.select(0, token));
    ++token;
  }
}

// The first `length` rows of one sequence, out of a cache of [blocks, block_size, heads * head_size].
Values read_pages(const Tensor& cache, const Tensor& blocks, int64_t length) {
  const Values numbers = blocks.read();
  Values rows;
  for (int64_t token = 0; token < length; ++token) {
    const Tensor block = cache.select(0, std::llrint(numbers.at(token / cache.size(1))));
    const Values row = block.select(0, token % cache.size(1)).read();
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

// Each tensor is [tokens, heads, head_size]. The queries are the sequence's last tokens.
void attend_in_sequence(const Tensor& q, const Tensor& k, const Tensor& v, double scale, bool causal,
                        const Tensor& out) {
  const int64_t queries = q.size(0);
  const int64_t keys = k.size(0);
  for (int64_t head = 0; head < q.size(1); ++head) {
    const int64_t shared = head * k.size(1) / q.size(1);
    Values scores = multiply(q.select(1, head), k.select(1, shared).transpose(0, 1));
    for (int64_t row = 0; row < queries; ++row) {
      const std::span line = std::span(scores).subspan(row * keys, keys);
      for (int64_t key = 0; key < keys; ++key) {
        line[key] = causal && key > keys - queries + row ? -HUGE_VAL : line[key] * scale;
      }
      softmax(line);
    }
    const Tensor weights = Tensor::contiguous(Type::kDouble, {queries, keys}, scores.data());
    out.select(1, head).write(multiply(weights, v.select(1, shared)));
  }
}

// `query_ends` are running sums. So are `key_lengths`, unless there is a block table.
void attend_packed(const Tensor& q, const Tensor& k, const Tensor& v, const Shape& query_ends, const Shape& key_lengths,
                   const OptionalTensor& block_table, int64_t key_heads, double scale, bool causal, const Tensor& out) {
  require(is_16_bit(q.type), "the query must be fp16 or bf16");
  require(query_ends.size() == key_lengths.size() && query_ends.back() == q.size(0), "the lengths do not fit");
  for (int64_t sequence = 0; sequence < std::ssize(query_ends); ++sequence) {
    const auto part = [&](const Tensor& packed, const Shape& ends) {
      const int64_t start = sequence == 0 ? 0 : ends[sequence - 1];
      return packed.narrow(0, start, ends[sequence] - start);
    };
    const auto read = [&](const Tensor& source) {
      return block_table ? read_pages(source, block_table->select(0, sequence), key_lengths[sequence])
                         : part(source, key_lengths).read();
    };
    Values keys = read(k);
    Values values = read(v);
    const Shape shape{std::ssize(keys) / (key_heads * q.size(2)), key_heads, q.size(2)};
    attend_in_sequence(part(q, query_ends), Tensor::contiguous(Type::kDouble, shape, keys.data()),
                       Tensor::contiguous(Type::kDouble, shape, values.data()), scale, causal, part(out, query_ends));
  }
}

}  // namespace

ACLNN_OP(RopeWithSinCosCacheV2,
         [](const Tensor& positions, const Tensor& q, const Tensor& k, const Tensor& table, Unread /*sections*/,
            int64_t head_size, bool by_halves, int64_t /*cache_mode*/, const Tensor& q_out, const Tensor& k_out) {
           if (!by_halves || positions.dims() != 1)
             unimplemented("a rotation of pairs, or by several positions a token");
           rotate_halves(positions, q, table, head_size, q_out);
           rotate_halves(positions, k, table, head_size, k_out);
         })

ACLNN_OP(ScatterPaKvCache,
         [](const Tensor& k, const Tensor& k_cache, const Tensor& slots, const Tensor& v, const Tensor& v_cache, Unread,
            Unread, Unread, const std::string& cache_mode, const std::string& scatter_mode, Unread, Unread) {
           if (cache_mode != "Norm" || scatter_mode != "None") unimplemented("an NZ or a compressed cache");
           store(k, slots, k_cache);
           store(v, slots, v_cache);
         })

ACLNN_OP(FusedInferAttentionScoreV3,
         [](const Tensor& q, const std::vector<Tensor>& k, const std::vector<Tensor>& v, Unread,
            const OptionalTensor& mask, const Shape& query_ends, const Shape& key_lengths, Unread, Unread, Unread,
            Unread, Unread, Unread, Unread, const OptionalTensor& block_table, Unread, Unread, Unread, Unread, Unread,
            Unread, Unread, Unread, Unread, Unread, Unread, Unread, int64_t /*heads*/, double scale, int64_t, int64_t,
            const std::string& layout, int64_t key_heads, int64_t sparse_mode, int64_t, int64_t, int64_t, bool, int64_t,
            int64_t, const Tensor& out, Unread) {
           const bool causal = sparse_mode == kCausalFromBottomRight;
           if (layout != "TND" || k.at(0).type != q.type || (!causal && (sparse_mode != kNoMask || mask))) {
             unimplemented("attention with a layout other than TND, a quantised cache or a mask that is not causal");
           }
           attend_packed(q, k.at(0), v.at(0), query_ends, key_lengths, block_table, key_heads, scale, causal, out);
         })

}  // namespace stand_in
