// As much of FlashAttentionScore as scaled_dot_product_attention uses in inference.
#include <algorithm>
#include <cmath>

#include "aclnn.h"
#include "matmul.h"
#include "reductions.h"

namespace stand_in {
namespace {

// An argument that scaled_dot_product_attention leaves at its default, or an output that only training reads.
using Unused = const void*;

constexpr int64_t kMaskAsGiven = 0;
constexpr int64_t kCausalFromTopLeft = 2;

// `hidden` is not zero where a query may not see a key. A query that sees no key gives zeros.
void attend_one_head(const Tensor& q, const Tensor& k, const Tensor& v, const Values& hidden, double scale,
                     const Tensor& out) {
  const size_t keys = k.size(0);
  Values scores = multiply(q, k.transpose(0, 1));
  for (size_t i = 0; i < scores.size(); ++i) scores[i] = hidden[i] != 0 ? -HUGE_VAL : scores[i] * scale;
  for (size_t start = 0; start < scores.size(); start += keys) {
    const std::span line = std::span(scores).subspan(start, keys);
    if (std::ranges::count(line, -HUGE_VAL) == std::ssize(line)) {
      std::ranges::fill(line, 0);
    } else {
      softmax(line);
    }
  }
  out.write(multiply(Tensor::contiguous(Type::kDouble, {q.size(0), k.size(0)}, scores.data()), v));
}

void attend(const Tensor& q, const Tensor& k, const Tensor& v, OptionalTensor mask, double scale, double keep,
            const std::string& layout, int64_t sparse_mode, const Tensor& out) {
  if (layout != "BNSD" || keep != 1 || (sparse_mode != kMaskAsGiven && sparse_mode != kCausalFromTopLeft)) {
    unimplemented("attention with dropout, a sparse mask or a layout other than BNSD");
  }
  const Shape scores{q.size(0), q.size(1), q.size(2), k.size(2)};
  for (int64_t batch = 0; batch < scores[0]; ++batch) {
    for (int64_t head = 0; head < scores[1]; ++head) {
      const auto part = [&](const Tensor& t) { return t.select(0, batch).select(0, head * t.size(1) / scores[1]); };
      Values hidden(scores[2] * scores[3]);
      if (sparse_mode == kCausalFromTopLeft) {
        for (int64_t i = 0; i < std::ssize(hidden); ++i) hidden[i] = i % scores[3] > i / scores[3];
      } else if (mask) {
        hidden = part(mask->expand(scores)).read();
      }
      attend_one_head(part(q), part(k), part(v), hidden, scale, part(out));
    }
  }
}

}  // namespace

ACLNN_OP(FlashAttentionScore,
         [](const Tensor& q, const Tensor& k, const Tensor& v, Unused, Unused, Unused, const OptionalTensor& mask,
            Unused, double scale, double keep, int64_t, int64_t, int64_t, const std::string& layout, int64_t,
            int64_t sparse_mode, Unused, Unused, Unused,
            const Tensor& out) { attend(q, k, v, mask, scale, keep, layout, sparse_mode, out); })

ACLNN_OP(FlashAttentionScoreV3,
         [](const Tensor& q, const Tensor& k, const Tensor& v, Unused, Unused, Unused, const OptionalTensor& mask,
            Unused, Unused, Unused, Unused, double scale, double keep, int64_t, int64_t, int64_t,
            const std::string& layout, int64_t, int64_t sparse_mode, int64_t, Unused, Unused, Unused,
            const Tensor& out) { attend(q, k, v, mask, scale, keep, layout, sparse_mode, out); })

ACLNN_OP(FlashAttentionScoreV4,
         [](const Tensor& q, const Tensor& k, const Tensor& v, Unused, Unused, Unused, const OptionalTensor& mask,
            Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, double scale,
            double keep, int64_t, int64_t, int64_t, const std::string& layout, int64_t, int64_t sparse_mode, int64_t,
            int64_t, Unused, int64_t, int64_t, Unused, Unused, Unused,
            const Tensor& out) { attend(q, k, v, mask, scale, keep, layout, sparse_mode, out); })

}  // namespace stand_in
