// What plain transformers needs to generate: for its static cache, sampling, beam search, experts and GPT-2's norm.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "aclnn.h"
#include "reductions.h"

namespace stand_in {
namespace {

void index_copy(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  int64_t next = 0;
  for (const double chosen : index.read()) {
    require(0 <= chosen && chosen < static_cast<double>(self.size(dim)), "an index is out of range");
    self.select(dim, static_cast<int64_t>(chosen)).copy_from(source.select(dim, next++));
  }
}

void sort_lines(const Tensor& self, bool /*stable*/, int64_t dim, bool descending, const Tensor& out,
                const Tensor& places) {
  const Values values = self.move_to_end(dim).read();
  Values sorted;
  Values sorted_places;
  std::vector<size_t> order(self.size(dim));
  for (size_t start = 0; start < values.size(); start += order.size()) {
    std::iota(order.begin(), order.end(), start);
    std::ranges::stable_sort(order, {}, [&](size_t at) { return descending ? -values[at] : values[at]; });
    for (const size_t at : order) {
      sorted.push_back(values[at]);
      sorted_places.push_back(static_cast<double>(at - start));
    }
  }
  out.move_to_end(dim).write(sorted);
  places.move_to_end(dim).write(sorted_places);
}

void scatter_lines(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source, int64_t reduction,
                   const Tensor& out) {
  if (reduction != 0 || index.shape != self.shape || source.shape != self.shape) {
    unimplemented("aclnnScatter with a reduction or with unlike shapes");
  }
  const int64_t length = self.size(dim);
  const Values places = index.move_to_end(dim).read();
  const Values placed = source.move_to_end(dim).read();
  Values values = self.move_to_end(dim).read();
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    const auto place = static_cast<int64_t>(places[i]);
    require(0 <= place && place < length, "an index is out of range");
    values[i - i % length + place] = placed[i];
  }
  out.move_to_end(dim).write(values);
}

void log_softmax(const Tensor& self, int64_t dim, const Tensor& out) {
  Values values = self.move_to_end(dim).read();
  const size_t length = self.size(dim);
  for (size_t start = 0; start < values.size(); start += length) softmax(std::span(values).subspan(start, length));
  for (double& value : values) value = std::log(value);
  out.move_to_end(dim).write(values);
}

void histogram(const Tensor& self, int64_t bins, Scalar low, Scalar high, const Tensor& out) {
  if (low.value >= high.value) unimplemented("aclnnHistc without a range");
  Values counts(bins);
  for (const double value : self.read()) {
    if (value < low.value || value > high.value) continue;
    const double bin = (value - low.value) * static_cast<double>(bins) / (high.value - low.value);
    ++counts[std::min(static_cast<int64_t>(bin), bins - 1)];
  }
  out.write(counts);
}

void index_put(const Tensor& self, const std::vector<Tensor>& indices, const Tensor& values, bool accumulate,
               bool /*unsafe*/) {
  if (accumulate || indices.size() != 1 || indices[0].dims() != 1 || indices[0].type == Type::kBool) {
    unimplemented("aclnnIndexPutImpl with anything but one list of rows to replace");
  }
  Shape rows = self.shape;
  rows[0] = indices[0].count();
  index_copy(self, 0, indices[0], values.expand(rows));
}

void scatter_value(const Tensor& self, int64_t dim, const Tensor& index, Scalar value, int64_t reduction) {
  const int64_t length = self.size(dim);
  const int64_t chosen = index.size(dim);
  if (reduction != 0 || index.count() / chosen != self.count() / length) {
    unimplemented("aclnnInplaceScatterValue with a reduction or into some lines only");
  }
  const Values places = index.move_to_end(dim).read();
  Values values = self.move_to_end(dim).read();
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    const auto place = static_cast<int64_t>(places[i]);
    require(0 <= place && place < length, "an index is out of range");
    values[i / chosen * length + place] = value.value;
  }
  self.move_to_end(dim).write(values);
}

// The last two results serve only training.
void layer_norm(const Tensor& self, const Shape& normalized, const Tensor& weight, const Tensor& bias, double eps,
                const Tensor& out, const void* /*mean*/, const void* /*inverse_deviation*/) {
  const auto length = static_cast<size_t>(product(normalized));
  const Values scale = weight.read();
  const Values shift = bias.read();
  Values values = self.read();
  for (size_t start = 0; start < values.size(); start += length) {
    const std::span line = std::span(values).subspan(start, length);
    const double mean = std::reduce(line.begin(), line.end()) / static_cast<double>(length);
    for (double& value : line) value -= mean;
    const double variance =
        std::inner_product(line.begin(), line.end(), line.begin(), 0.0) / static_cast<double>(length);
    for (size_t i = 0; i < length; ++i) line[i] = line[i] / std::sqrt(variance + eps) * scale[i] + shift[i];
  }
  out.write(values);
}

// A function of the seed and the offset, as the real one is, though not the same function.
void multinomial(const Tensor& self, int64_t samples, bool /*replacement*/, uint64_t seed, uint64_t offset,
                 const Tensor& out) {
  if (samples != 1) unimplemented("aclnnMultinomial with more than one sample");
  std::seed_seq seeds{seed, offset};
  std::mt19937_64 engine(seeds);
  const Values weights = self.read();
  Values drawn;
  for (auto row = weights.begin(); row != weights.end(); row += self.size(-1)) {
    drawn.push_back(std::discrete_distribution<int>(row, row + self.size(-1))(engine));
  }
  out.write(drawn);
}

}  // namespace

ACLNN_OP(InplaceIndexCopy, &index_copy)
ACLNN_OP(Sort, &sort_lines)
ACLNN_OP(Scatter, &scatter_lines)
ACLNN_OP(LogSoftmax, &log_softmax)
ACLNN_OP(Histc, &histogram)
ACLNN_OP(IndexPutImpl, &index_put)
ACLNN_OP(InplaceScatterValue, &scatter_value)
ACLNN_OP(LayerNorm, &layer_norm)
ACLNN_OP(Multinomial, &multinomial)

}  // namespace stand_in
