// Attention, with a running softmax over blocks of keys. Only isa.cpp includes this; see vec.h.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vec.h"

namespace flashcomm::kernels {
namespace {

constexpr float kHidden = -__builtin_inff(), kLowest = -__FLT_MAX__;

inline Vec larger(Vec a, Vec b) {
  return a > b ? a : b;
}

// e^x for x up to 0. What is too small to count is 0, so that no product is subnormal; and a NaN stays one.
inline Vec softmax_weight(Vec x) {
  return x < -60 ? 0 : exponential(x) + x * 0;
}

inline Vec capped(Vec score, float cap) {
  return cap == 0 ? score : times_sigmoid(broadcast(2 * cap), score * (2 / cap)) - cap;
}

inline float masked(float score, const Input& mask, int64_t token, int64_t key) {
  if (mask.dtype == Dtype::kInt8) return row_of<int8_t>(mask, token)[key] != 0 ? score : kHidden;
  with_type(mask.dtype, [&]<typename M>(M) { score += load(row_of<M>(mask, token) + key, 1)[0]; });
  return score;
}

// Divides one query's weighted values by the sum of its weights, and gates them.
template <typename T>
void write_head(const Attend& args, int64_t token, int64_t head, const float* mixed, float total) {
  const float factor = total == 0 ? 0 : 1 / total;
  T* out = row_of<T>(args.out, token) + head * args.width;
  along_row(args.width, [&](int64_t col, int64_t count) {
    Vec value = load(mixed + col, count) * factor;
    if (args.gate.data != nullptr) {
      value = times_sigmoid(value, load(row_of<T>(args.gate, token) + 2 * head * args.width + col, count));
    }
    store(out + col, value, count);
  });
}

// For decoding, whose cost is reading the cache. Each block of it is read from memory once, for all the heads.
template <typename T>
class OneToken {
 public:
  OneToken(const Attend& args, int64_t token, void* scratch)
      : args_(args),
        token_(token),
        pitch_(round_up(args.width, kLanes)),
        queries_(static_cast<float*>(scratch)),
        mixed_(queries_ + args.heads * pitch_),
        scores_(mixed_ + args.heads * pitch_),
        largest_(scores_ + args.heads * kAttendKeys),
        totals_(largest_ + args.heads) {}

  void run() {
    std::memset(mixed_, 0, args_.heads * pitch_ * sizeof(float));
    for (int64_t head = 0; head < args_.heads; ++head) {
      const T* query = row_of<T>(args_.query, token_) + head * args_.width;
      along_row(args_.width, [&](int64_t col, int64_t count) {
        store(queries_ + head * pitch_ + col, load(query + col, count) * args_.scale);
      });
      largest_[head] = kLowest;
      totals_[head] = 0;
    }
    const KeySpan span = args_.spans[token_];
    for (int64_t key = span.first; key < span.end; key += kAttendKeys) {
      block<kHeads>(0, key, smaller(kAttendKeys, span.end - key));
    }
    for (int64_t head = 0; head < args_.heads; ++head) {
      write_head<T>(args_, token_, head, mixed_ + head * pitch_, totals_[head]);
    }
  }

 private:
  static constexpr int kHeads = kRegisters == 32 ? 4 : 3;  // in a register tile, each against four keys or vectors
  static constexpr int64_t kLine = 64 / sizeof(T);

  template <int kCount>
  void block(int64_t head, int64_t key, int64_t keys) {
    for (; head + kCount <= args_.heads; head += kCount) {
      for (int64_t first = 0; first < keys; first += 4) score<kCount>(head, key, first, keys);
      for (int each = 0; each < kCount; ++each) weigh(head + each, key, keys);
      int64_t col = 0;
      for (; col + 4 * kLanes <= args_.width; col += 4 * kLanes) mix<kCount, 4>(head, key, keys, col, kLanes);
      for (; col < args_.width; col += kLanes) mix<kCount, 1>(head, key, keys, col, smaller(kLanes, args_.width - col));
    }
    if constexpr (kCount > 1) block<kCount - 1>(head, key, keys);
  }

  // Four keys of a block, of which those past its end repeat the last. Meanwhile it fetches their values.
  template <int kCount>
  void score(int64_t head, int64_t key, int64_t first, int64_t keys) {
    const T* rows[4];
    for (int i = 0; i < 4; ++i) rows[i] = row_of<T>(args_.keys, key + smaller(first + i, keys - 1));
    for (int64_t col = 0; head == 0 && col < 4 * args_.width; col += kLine) {
      __builtin_prefetch(row_of<T>(args_.values, key + first) + col, 0, 2);
    }
    Vec totals[kCount][4] = {};
    along_row(args_.width, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Vec values = load(rows[i] + col, count);
#pragma GCC unroll 4
        for (int each = 0; each < kCount; ++each)
          totals[each][i] += values * load(queries_ + (head + each) * pitch_ + col);
      }
    });
#pragma GCC unroll 4
    for (int each = 0; each < kCount; ++each) {
      write(scores_ + (head + each) * kAttendKeys + first,
            add_lanes(totals[each][0], totals[each][1], totals[each][2], totals[each][3]));
    }
  }

  // Turns a block's scores into weights, and brings what the earlier blocks gave to the same scale.
  void weigh(int64_t head, int64_t key, int64_t keys) {
    float* scores = scores_ + head * kAttendKeys;
    for (int64_t i = 0; args_.soft_cap != 0 && i < keys; i += kLanes) {
      store(scores + i, capped(load(scores + i), args_.soft_cap));
    }
    for (int64_t i = 0; args_.spans[token_].has_gaps && i < keys; ++i) {
      scores[i] = masked(scores[i], args_.mask, token_, key + i);
    }
    for (int64_t i = keys; i % kLanes != 0; ++i) scores[i] = kHidden;
    Vec tops = broadcast(largest_[head]);
    for (int64_t i = 0; i < keys; i += kLanes) tops = larger(load(scores + i), tops);
    float top = tops[0];
    for (int lane = 1; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    if (top > largest_[head]) {
      const Vec shrink = softmax_weight(broadcast(largest_[head] - top));
      float* mixed = mixed_ + head * pitch_;
      for (int64_t col = 0; col < pitch_; col += kLanes) store(mixed + col, load(mixed + col) * shrink);
      totals_[head] *= shrink[0];
      largest_[head] = top;
    }
    Vec total = {};
    for (int64_t i = 0; i < keys; i += kLanes) {
      const Vec weights = softmax_weight(load(scores + i) - top);
      store(scores + i, weights);
      total += weights;
    }
    totals_[head] += add_lanes(total);
  }

  // Adds some columns of a block's weighted values. Meanwhile it fetches those of the next block's keys.
  template <int kCount, int kVectors>
  __attribute__((always_inline)) void mix(int64_t head, int64_t key, int64_t keys, int64_t col, int64_t count) {
    Vec totals[kCount * kVectors];
    const auto place = [&](int i) { return mixed_ + (head + i / kVectors) * pitch_ + col + i % kVectors * kLanes; };
#pragma GCC unroll 16
    for (int i = 0; i < kCount * kVectors; ++i) totals[i] = load(place(i));
    const T *row = row_of<T>(args_.values, key) + col, *next = row_of<T>(args_.keys, key + kAttendKeys) + col;
    const float* weights = scores_ + head * kAttendKeys;
    for (int64_t i = 0; i < keys; ++i, row += args_.values.stride, next += args_.keys.stride) {
      for (int64_t ahead = 0; ahead < kVectors * kLanes; ahead += kLine) __builtin_prefetch(next + ahead, 0, 2);
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        const Vec values = load(row + vector * kLanes, count);
#pragma GCC unroll 4
        for (int each = 0; each < kCount; ++each)
          totals[each * kVectors + vector] += values * weights[each * kAttendKeys + i];
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount * kVectors; ++i) store(place(i), totals[i]);
  }

  const Attend& args_;
  const int64_t token_, pitch_;
  float* const queries_;  // [heads, pitch], as is what they have mixed
  float* const mixed_;
  float* const scores_;   // [heads, kAttendKeys]
  float* const largest_;  // [heads]: each one's largest score so far, and the sum of its weights
  float* const totals_;
};

// For a prefill. Each lane of a vector is one query, and keys and values are broadcast against a panel of them, so the
// softmax never crosses lanes. A panel skips the keys that none of its queries sees.
template <typename T>
class ManyQueries {
 public:
  ManyQueries(const Attend& args, void* scratch)
      : args_(args),
        count_(args.tokens * args.heads),
        pitch_(round_up(args.width, kLanes)),
        keys_(static_cast<float*>(scratch)),
        values_(keys_ + kAttendKeys * pitch_),
        scores_(reinterpret_cast<Column*>(values_ + kAttendKeys * pitch_)) {}

  void run() {
    int64_t first = INT32_MAX, end = 0;
    for (int64_t query = 0; query < count_; query += kQueries) {
      const Panel panel = pack(query);
      first = smaller(first, panel.limits->any_first);
      end = larger(end, panel.limits->any_end);
    }
    for (int64_t key = first; key < end; key += kAttendKeys) {
      const int64_t keys = smaller(kAttendKeys, end - key);
      for (int64_t i = 0; i < round_up(keys, kStrip); ++i) {
        widen(row_of<T>(args_.keys, key + smaller(i, keys - 1)), keys_ + i * pitch_);
        widen(row_of<T>(args_.values, key + smaller(i, keys - 1)), values_ + i * pitch_);
      }
      for (int64_t query = 0; query < count_; query += kQueries) block(query, key, keys);
    }
    for (int64_t query = 0; query < count_; ++query) {
      const Panel panel = panel_at(query);
      for (int64_t col = 0; col < args_.width; ++col) keys_[col] = panel.mixed[col].lane(query);
      write_head<T>(args_, query / args_.heads, query % args_.heads, keys_, panel.limits->totals.lane(query));
    }
  }

 private:
  static constexpr int64_t kVectors = 3, kStrip = 4, kQueries = kVectors * kLanes;  // a register tile

  // A value for each query of a panel.
  struct Column {
    Vec vectors[kVectors];

    float lane(int64_t query) const { return vectors[query % kQueries / kLanes][query % kLanes]; }
    void set(int64_t query, float value) { vectors[query % kQueries / kLanes][query % kLanes] = value; }
  };
  struct Limits {
    Column largest, totals;
    Ints first[kVectors], end[kVectors];
    int64_t any_first, any_end;  // the keys that some query sees
    int64_t all_first, all_end;  // those that lie in every query's span
    bool has_gaps;
  };
  struct Panel {
    Limits* limits;
    Column* queries;  // [pitch], as is what they have mixed
    Column* mixed;
  };

  Panel panel_at(int64_t query) const {
    constexpr int64_t kLimits = (sizeof(Limits) + sizeof(Column) - 1) / sizeof(Column);
    Column* first = scores_ + kAttendKeys + query / kQueries * (kLimits + 2 * pitch_);
    return {reinterpret_cast<Limits*>(first), first + kLimits, first + kLimits + pitch_};
  }

  void widen(const T* from, float* to) const {
    along_row(args_.width, [&](int64_t col, int64_t count) { store(to + col, load(from + col, count)); });
  }

  // The lanes past the last query repeat it.
  Panel pack(int64_t first) const {
    const Panel panel = panel_at(first);
    Limits& limits = *panel.limits = Limits{{}, {}, {}, {}, INT32_MAX, 0, 0, INT32_MAX, false};
    std::memset(panel.mixed, 0, pitch_ * sizeof(Column));
    for (int64_t lane = 0; lane < kQueries; ++lane) {
      const int64_t query = smaller(first + lane, count_ - 1), token = query / args_.heads;
      widen(row_of<T>(args_.query, token) + query % args_.heads * args_.width, keys_);
      for (int64_t col = 0; col < args_.width; ++col) panel.queries[col].set(lane, keys_[col] * args_.scale);
      const KeySpan span = args_.spans[token];
      limits.largest.set(lane, kLowest);
      limits.first[lane / kLanes][lane % kLanes] = span.first;
      limits.end[lane / kLanes][lane % kLanes] = span.end;
      limits.all_first = larger(limits.all_first, span.first);
      limits.all_end = smaller(limits.all_end, span.end);
      limits.has_gaps |= span.has_gaps;
      if (span.first == span.end) continue;
      limits.any_first = smaller(limits.any_first, span.first);
      limits.any_end = larger(limits.any_end, span.end);
    }
    return panel;
  }

  // out[i] = out[i] * keep + the sum over j of scalars[i * across + j * along] * columns[j], for a strip of i.
  static __attribute__((always_inline)) void multiply(const float* scalars, int64_t across, int64_t along,
                                                      const Column* columns, int64_t depth, const Column* keep,
                                                      Column* out) {
    Vec tile[kStrip * kVectors];
#pragma GCC unroll 12
    for (int i = 0; i < kStrip * kVectors; ++i) {
      tile[i] = keep != nullptr ? out[i / kVectors].vectors[i % kVectors] * keep->vectors[i % kVectors] : Vec{};
    }
    for (const Column* end = columns + depth; columns < end; ++columns, scalars += along) {
#pragma GCC unroll 12
      for (int i = 0; i < kStrip * kVectors; ++i)
        tile[i] += columns->vectors[i % kVectors] * scalars[i / kVectors * across];
    }
#pragma GCC unroll 12
    for (int i = 0; i < kStrip * kVectors; ++i) out[i / kVectors].vectors[i % kVectors] = tile[i];
  }

  void block(int64_t query, int64_t key, int64_t keys) const {
    const Panel panel = panel_at(query);
    const int64_t first = larger(panel.limits->any_first - key, 0), end = smaller(panel.limits->any_end - key, keys);
    if (first >= end) return;
    for (int64_t i = first / kStrip * kStrip; i < end; i += kStrip) {
      multiply(keys_ + i * pitch_, pitch_, 1, panel.queries, args_.width, nullptr, scores_ + i);
    }
    for (int64_t i = first; i < end; ++i) hide(*panel.limits, query, key + i, scores_[i]);
    const Column keep = weigh(*panel.limits, first, end);
    for (int64_t col = 0; col < args_.width; col += kStrip) {
      multiply(values_ + first * pitch_ + col, 1, pitch_, scores_ + first, end - first, &keep, panel.mixed + col);
    }
  }

  // Caps and masks the scores of one key.
  void hide(const Limits& limits, int64_t query, int64_t key, Column& scores) const {
    if (args_.soft_cap == 0 && !limits.has_gaps && key >= limits.all_first && key < limits.all_end) return;
    const auto position = static_cast<int32_t>(key);
    for (int vector = 0; vector < kVectors; ++vector) {
      const Ints is_seen = (limits.first[vector] <= position) & (limits.end[vector] > position);
      scores.vectors[vector] = is_seen != 0 ? capped(scores.vectors[vector], args_.soft_cap) : kHidden;
    }
    for (int64_t lane = 0; limits.has_gaps && lane < smaller(kQueries, count_ - query); ++lane) {
      scores.set(lane, masked(scores.lane(lane), args_.mask, (query + lane) / args_.heads, key));
    }
  }

  // Turns scores into weights. Returns the factor that brings what the earlier blocks gave to the same scale.
  Column weigh(Limits& limits, int64_t first, int64_t end) const {
    Column top = limits.largest, keep, totals;
    for (int64_t i = first; i < end; ++i) {
      for (int v = 0; v < kVectors; ++v) top.vectors[v] = larger(scores_[i].vectors[v], top.vectors[v]);
    }
    for (int v = 0; v < kVectors; ++v) {
      keep.vectors[v] = softmax_weight(limits.largest.vectors[v] - top.vectors[v]);
      totals.vectors[v] = limits.totals.vectors[v] * keep.vectors[v];
    }
    for (int64_t i = first; i < end; ++i) {
      for (int v = 0; v < kVectors; ++v) {
        totals.vectors[v] += scores_[i].vectors[v] = softmax_weight(scores_[i].vectors[v] - top.vectors[v]);
      }
    }
    limits.largest = top;
    limits.totals = totals;
    return keep;
  }

  const Attend& args_;
  const int64_t count_, pitch_;
  float* const keys_;  // [kAttendKeys, pitch], as are the values
  float* const values_;
  Column* const scores_;  // [kAttendKeys]; the panels follow
};

}  // namespace
}  // namespace flashcomm::kernels
