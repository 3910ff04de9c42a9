#include "decoder/mixture.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace flashcomm::decoder {
namespace {

// A token's route is a row of floats: its experts' numbers, their weights, and the shared expert's weight.
int64_t route_width(const Mixture& mixture) {
  return 2 * mixture.top_k + 1;
}

// It spoils the logits. A NaN among them makes every weight one, and the choices are still experts.
void choose(const Mixture& mixture, float* logits, int64_t experts, float* route) {
  const float top = *std::max_element(logits, logits + experts);
  float total = 0, chosen = 0;
  for (int64_t expert = 0; expert < experts; ++expert) total += logits[expert] = std::exp(logits[expert] - top);
  float* weights = route + mixture.top_k;
  for (int64_t choice = 0; choice < mixture.top_k; ++choice) {
    float* best = std::max_element(logits, logits + experts);
    route[choice] = static_cast<float>(best - logits);
    chosen += weights[choice] = std::exchange(*best, -1) / total;
  }
  for (int64_t choice = 0; mixture.normalizes && choice < mixture.top_k; ++choice) weights[choice] /= chosen;
}

// The routes of `rows` rows of x from `first` on. Those past its end are zeros.
at::Tensor route_rows(const Mixture& mixture, const at::Tensor& x, int64_t first, int64_t rows) {
  const int64_t experts = mixture.router.size(0), width = route_width(mixture),
                real = real_rows(x.size(0), first, rows);
  const at::Tensor logits = cpu::empty({rows, experts}, at::kFloat);
  at::Tensor routes = cpu::empty({rows, width}, at::kFloat);
  std::memset(routes.mutable_data_ptr(), 0, routes.nbytes());
  const auto multiply = [&](const at::Tensor& weight, kernels::Output out) {
    cpu::matmul(
        {cpu::input_of(x).from(first, 0), cpu::input_of(weight), nullptr, out, real, weight.size(0), x.size(1)});
  };
  multiply(mixture.router, cpu::output_of(logits));
  if (mixture.shared) multiply(mixture.shared_gate, cpu::output_of(routes).from(0, width - 1));
  at::parallel_for(0, real, 32, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* route = routes.mutable_data_ptr<float>() + row * width;
      choose(mixture, logits.mutable_data_ptr<float>() + row * experts, experts, route);
      route[width - 1] = 1 / (1 + std::exp(-route[width - 1]));
    }
  });
  return routes;
}

// `count` columns of the routes, from `first` on.
template <typename T>
at::Tensor columns_of(const at::Tensor& routes, int64_t first, int64_t count) {
  at::Tensor columns = cpu::empty({routes.size(0), count}, c10::CppTypeToScalarType<T>::value);
  for (int64_t row = 0; row < routes.size(0); ++row) {
    const float* from = routes.const_data_ptr<float>() + row * routes.size(1) + first;
    std::transform(from, from + count, columns.mutable_data_ptr<T>() + row * count,
                   [](float x) { return static_cast<T>(x); });
  }
  return columns;
}

}  // namespace

at::Tensor run_mixture(const Mixture& mixture, const at::Tensor& x, int64_t tokens, const Ranks& ranks) {
  const int64_t top_k = mixture.top_k, share = ranks.shards_tokens() ? x.size(0) : ceil_div(tokens, ranks.size());
  const at::Tensor routes =
      ranks.gather(route_rows(mixture, x, ranks.shards_tokens() ? 0 : ranks.rank() * share, share), tokens);
  Routed routed{x, {}, columns_of<int64_t>(routes, 0, top_k), columns_of<float>(routes, top_k, top_k)};
  if (format_of(cpu::dtype_of(mixture.experts.down)).quantizes_x) std::tie(routed.x, routed.x_scale) = quantize(x);
  for (at::Tensor* rows : {&routed.x, &routed.x_scale}) {
    if (ranks.shards_tokens() && rows->defined()) *rows = ranks.gather(*rows, tokens);
  }

  const at::Tensor partial = run_experts(mixture.experts, routed, x.scalar_type());
  if (mixture.shared) {
    routed.choices = cpu::empty({tokens, 1}, at::kLong).zero_();
    routed.weights = columns_of<float>(routes, 2 * top_k, 1);
    partial.add_(run_experts(*mixture.shared, routed, x.scalar_type()));
  }
  at::Tensor sum = ranks.sum(partial, mixture.wire);
  if (x.scalar_type() == at::kFloat) return sum;
  at::Tensor rounded = cpu::empty(sum.sizes(), x.scalar_type());
  cpu::sum(
      {.first_part = cpu::input_of(sum), .out = cpu::output_of(rounded), .rows = sum.size(0), .cols = sum.size(1)});
  return rounded;
}

}  // namespace flashcomm::decoder
