// Ops that work along dimensions.
#include "reductions.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "aclnn.h"

namespace stand_in {
namespace {

using Line = std::span<double>;
using Reduction = double (*)(Line);

double sum(Line line) {
  return std::accumulate(line.begin(), line.end(), 0.0);
}
double mean(Line line) {
  return sum(line) / static_cast<double>(line.size());
}
double any(Line line) {
  return std::ranges::count(line, 0.0) < std::ssize(line);
}
double all(Line line) {
  return std::ranges::count(line, 0.0) == 0;
}

// The place of the first NaN, or else of the first largest (kSign 1) or smallest (kSign -1) element.
template <int kSign>
double place_of_extreme(Line line) {
  require(!line.empty(), "an empty tensor has no extreme");
  size_t best = 0;
  for (size_t i = 1; i < line.size() && !std::isnan(line[best]); ++i) {
    if (std::isnan(line[i]) || kSign * line[i] > kSign * line[best]) best = i;
  }
  return static_cast<double>(best);
}

template <int kSign>
double extreme(Line line) {
  return line[static_cast<size_t>(place_of_extreme<kSign>(line))];
}

// No dimensions means all of them.
void reduce(const Tensor& self, Shape dims, const Tensor& out, Reduction reduction) {
  Tensor source = self;
  if (self.dims() > 0) {
    for (int64_t& dim : dims) dim = self.axis(dim);
    std::ranges::sort(dims, std::greater());
    for (const int64_t dim : dims) source = source.move_to_end(dim);
  }
  Values values = source.read();
  Values results(out.count());
  for (size_t i = 0; i < results.size(); ++i) {
    const size_t length = values.size() / results.size();
    results[i] = reduction(Line(values).subspan(i * length, length));
  }
  out.write(results);
}

template <Reduction kReduction>
void over_all(const Tensor& self, const Tensor& out) {
  reduce(self, {}, out, kReduction);
}

template <Reduction kReduction>
void over_dim(const Tensor& self, int64_t dim, bool /*keep_dim*/, const Tensor& out) {
  reduce(self, {dim}, out, kReduction);
}

template <Reduction kReduction>
void over_dims(const Tensor& self, const Shape& dims, bool /*keep_dims*/, const Tensor& out) {
  reduce(self, dims, out, kReduction);
}

template <Reduction kReduction>
void over_dims_as(const Tensor& self, const Shape& dims, bool /*keep_dims*/, Type, const Tensor& out) {
  reduce(self, dims, out, kReduction);
}

template <int kSign>
void extreme_and_place(const Tensor& self, int64_t dim, bool /*keep_dim*/, const Tensor& out, const Tensor& places) {
  reduce(self, {dim}, out, extreme<kSign>);
  reduce(self, {dim}, places, place_of_extreme<kSign>);
}

void transform_lines(const Tensor& self, int64_t dim, const Tensor& out, void (*transform)(Line)) {
  const Tensor source = self.move_to_end(dim);
  const size_t length = source.size(-1);
  Values values = source.read();
  for (size_t start = 0; start < values.size(); start += length) transform(Line(values).subspan(start, length));
  out.move_to_end(dim).write(values);
}

// Always sorted. NaN counts as the largest, and equal elements keep their order.
void top_k(const Tensor& self, int64_t k, int64_t dim, bool largest, bool /*sorted*/, const Tensor& out,
           const Tensor& places) {
  const Tensor source = self.move_to_end(dim);
  require(0 <= k && k <= source.size(-1), "k is out of range");
  const Values values = source.read();
  const auto above = [&](size_t a, size_t b) {
    return !std::isnan(values[b]) && (std::isnan(values[a]) || values[a] > values[b]);
  };
  std::vector<size_t> order(source.size(-1));
  Values chosen;
  Values chosen_places;
  for (size_t start = 0; start < values.size(); start += order.size()) {
    std::iota(order.begin(), order.end(), start);
    std::ranges::stable_sort(order, [&](size_t a, size_t b) { return largest ? above(a, b) : above(b, a); });
    for (const size_t at : std::span(order).first(k)) {
      chosen.push_back(values[at]);
      chosen_places.push_back(static_cast<double>(at - start));
    }
  }
  out.move_to_end(dim).write(chosen);
  places.move_to_end(dim).write(chosen_places);
}

}  // namespace

void softmax(std::span<double> line) {
  const double largest = extreme<1>(line);
  for (double& value : line) value = std::exp(value - largest);
  const double total = sum(line);
  for (double& value : line) value /= total;
}

ACLNN_OP(ReduceSum, &over_dims_as<sum>)
ACLNN_OP(Mean, &over_dims_as<mean>)
ACLNN_OP(Any, &over_dims<any>)
ACLNN_OP(All, &over_dims<all>)
ACLNN_OP(Max, &over_all<extreme<1>>)
ACLNN_OP(Min, &over_all<extreme<-1>>)
ACLNN_OP(Amax, &over_dims<extreme<1>>)
ACLNN_OP(Amin, &over_dims<extreme<-1>>)
ACLNN_OP(ArgMax, &over_dim<place_of_extreme<1>>)
ACLNN_OP(ArgMin, &over_dim<place_of_extreme<-1>>)
ACLNN_OP(MaxDim, &extreme_and_place<1>)
ACLNN_OP(MinDim, &extreme_and_place<-1>)
ACLNN_OP(Topk, &top_k)
ACLNN_OP(TopkV2, [](const Tensor& self, int64_t k, int64_t dim, bool largest, bool sorted, int64_t /*policy*/,
                    const Tensor& out, const Tensor& places) { top_k(self, k, dim, largest, sorted, out, places); })

ACLNN_OP(Equal, [](const Tensor& a, const Tensor& b, const Tensor& out) {
  out.fill(a.shape == b.shape && a.read() == b.read());
})
ACLNN_OP(Softmax, [](const Tensor& self, int64_t dim, const Tensor& out) { transform_lines(self, dim, out, softmax); })
ACLNN_OP(Cumsum, [](const Tensor& self, int64_t dim, Type, const Tensor& out) {
  transform_lines(self, dim, out, [](Line line) { std::partial_sum(line.begin(), line.end(), line.begin()); });
})

}  // namespace stand_in
