// Ops in which each element of the output depends on one element of each input.
#include <algorithm>
#include <cmath>
#include <random>

#include "aclnn.h"

namespace stand_in {
namespace {

using Unary = double (*)(double);
using Binary = double (*)(double, double);

Values spread(const Tensor& input, const Tensor& out) {
  return input.expand(out.shape).read();
}
Values spread(Scalar input, const Tensor& out) {
  return Values(out.count(), input.value);
}

void map(const Tensor& self, const Tensor& out, const std::function<double(double)>& function) {
  Values values = spread(self, out);
  for (double& value : values) value = function(value);
  out.write(values);
}

void combine(Values a, const Values& b, const Tensor& out, const std::function<double(double, double)>& function) {
  for (size_t i = 0; i < a.size(); ++i) a[i] = function(a[i], b[i]);
  out.write(a);
}

template <Unary kFunction>
void unary(const Tensor& self, const Tensor& out) {
  map(self, out, kFunction);
}

template <class Other, Binary kFunction>
void binary(const Tensor& self, const Other& other, const Tensor& out) {
  combine(spread(self, out), spread(other, out), out, kFunction);
}

template <class Other, Binary kFunction>
void binary_in_place(const Tensor& self, const Other& other) {
  binary<Other, kFunction>(self, other, self);
}

// self + kSign * alpha * other
template <class Self, class Other, int kSign>
void add(const Self& self, const Other& other, Scalar alpha, const Tensor& out) {
  combine(spread(self, out), spread(other, out), out, [&](double a, double b) { return a + kSign * alpha.value * b; });
}

template <class Other, int kSign>
void add_in_place(const Tensor& self, const Other& other, Scalar alpha) {
  add<Tensor, Other, kSign>(self, other, alpha, self);
}

template <class IfTrue>
void where(const Tensor& condition, const IfTrue& if_true, const Tensor& if_false, const Tensor& out) {
  const Values conditions = spread(condition, out);
  const Values chosen = spread(if_true, out);
  Values values = spread(if_false, out);
  for (size_t i = 0; i < values.size(); ++i) {
    if (conditions[i] != 0) values[i] = chosen[i];
  }
  out.write(values);
}

template <class Value>
void masked_fill(const Tensor& self, const Tensor& mask, const Value& value) {
  where(mask, value, self, self);
}

uint64_t to_bits(double integer) {
  return std::llrint(integer);
}
double from_bits(uint64_t bits) {
  return static_cast<double>(static_cast<int64_t>(bits));
}

double gelu(double x) {
  return x * (1 + std::erf(x / M_SQRT2)) / 2;
}
double times(double a, double b) {
  return a * b;
}
double divided(double a, double b) {
  return a / b;
}
double floor_divided(double a, double b) {
  return std::floor(a / b);
}
double modulo(double a, double b) {
  return a - b * std::floor(a / b);
}
double power(double a, double b) {
  return std::pow(a, b);
}
double larger(double a, double b) {
  return std::isnan(a) || a > b ? a : b;
}
double smaller(double a, double b) {
  return std::isnan(a) || a < b ? a : b;
}
double equal(double a, double b) {
  return a == b;
}
double unequal(double a, double b) {
  return a != b;
}
double less(double a, double b) {
  return a < b;
}
double at_most(double a, double b) {
  return a <= b;
}
double greater(double a, double b) {
  return a > b;
}
double at_least(double a, double b) {
  return a >= b;
}
double both(double a, double b) {
  return a != 0 && b != 0;
}
double either(double a, double b) {
  return a != 0 || b != 0;
}
double bits_of_both(double a, double b) {
  return from_bits(to_bits(a) & to_bits(b));
}
double bits_of_either(double a, double b) {
  return from_bits(to_bits(a) | to_bits(b));
}

template <class Distribution>
void draw(const Tensor& self, Distribution distribution, uint64_t seed, uint64_t offset) {
  std::seed_seq seeds{seed, offset};
  std::mt19937 generator(seeds);
  Values values(self.count());
  for (double& value : values) value = distribution(generator);
  self.write(values);
}

}  // namespace

ACLNN_OP(InplaceCopy, [](const Tensor& self, const Tensor& source) { self.copy_from(source); })
ACLNN_OP(Cast, [](const Tensor& self, Type, const Tensor& out) { out.copy_from(self); })
ACLNN_OP(InplaceZero, [](const Tensor& self) { self.fill(0); })
ACLNN_OP(InplaceOne, [](const Tensor& self) { self.fill(1); })
ACLNN_OP(InplaceFillScalar, [](const Tensor& self, Scalar value) { self.fill(value.value); })
ACLNN_OP(InplaceFillTensor, [](const Tensor& self, const Tensor& value) { self.copy_from(value); })
ACLNN_OP(InplaceMaskedFillScalar, &masked_fill<Scalar>)
ACLNN_OP(InplaceMaskedFillTensor, &masked_fill<Tensor>)
ACLNN_OP(SWhere, &where<Tensor>)

ACLNN_OP(Arange, [](Scalar start, Scalar /*end*/, Scalar step, const Tensor& out) {
  Values values(out.count());
  for (size_t i = 0; i < values.size(); ++i) values[i] = start.value + static_cast<double>(i) * step.value;
  out.write(values);
})
ACLNN_OP(InplaceNormal, [](const Tensor& self, float mean, float deviation, uint64_t seed, uint64_t offset) {
  draw(self, std::normal_distribution<double>(mean, deviation), seed, offset);
})
ACLNN_OP(InplaceUniform, [](const Tensor& self, double from, double to, uint64_t seed, uint64_t offset) {
  draw(self, std::uniform_real_distribution<double>(from, to), seed, offset);
})

#define UNARY_OP(name, expression) ACLNN_OP(name, &unary<+[](double x) -> double { return expression; }>)

UNARY_OP(Abs, std::abs(x))
UNARY_OP(Cos, std::cos(x))
UNARY_OP(Exp, std::exp(x))
UNARY_OP(Gelu, gelu(x))
UNARY_OP(IsFinite, std::isfinite(x))
UNARY_OP(IsInf, std::isinf(x))
UNARY_OP(IsNegInf, std::isinf(x) && x < 0)
UNARY_OP(LogicalNot, x == 0)
UNARY_OP(Neg, -x)
UNARY_OP(Reciprocal, 1 / x)
UNARY_OP(Relu, larger(x, 0))
UNARY_OP(Round, std::nearbyint(x))
UNARY_OP(Rsqrt, 1 / std::sqrt(x))
UNARY_OP(Sigmoid, 1 / (1 + std::exp(-x)))
UNARY_OP(Silu, x / (1 + std::exp(-x)))
UNARY_OP(Sin, std::sin(x))
UNARY_OP(Sqrt, std::sqrt(x))
UNARY_OP(Tanh, std::tanh(x))

ACLNN_OP(InplaceRound, [](const Tensor& self) { map(self, self, [](double x) { return std::nearbyint(x); }); })
ACLNN_OP(BitwiseNot, [](const Tensor& self, const Tensor& out) {
  map(self, out, [&](double x) { return self.type == Type::kBool ? 1 - x : -1 - x; });
})
// The approximate form is computed exactly too.
ACLNN_OP(GeluV2, [](const Tensor& self, int64_t /*approximate*/, const Tensor& out) { map(self, out, gelu); })
ACLNN_OP(IsClose, [](const Tensor& self, const Tensor& other, double relative, double absolute, bool nans_are_equal,
                     const Tensor& out) {
  combine(spread(self, out), spread(other, out), out, [&](double a, double b) {
    if (std::isnan(a) && std::isnan(b)) return nans_are_equal;
    return a == b || (std::isfinite(b) && std::abs(a - b) <= absolute + relative * std::abs(b));
  });
})
ACLNN_OP(Clamp, [](const Tensor& self, std::optional<Scalar> low, std::optional<Scalar> high, const Tensor& out) {
  map(self, out,
      [&](double x) { return smaller(larger(x, low ? low->value : -INFINITY), high ? high->value : INFINITY); });
})

// An op whose second operand is a tensor, and its twin that takes a scalar.
#define BINARY_OPS(with_tensor, with_scalar, function) \
  ACLNN_OP(with_tensor, &binary<Tensor, function>)     \
  ACLNN_OP(with_scalar, &binary<Scalar, function>)

BINARY_OPS(Mul, Muls, times)
BINARY_OPS(Div, Divs, divided)
BINARY_OPS(FloorDivide, FloorDivides, floor_divided)
BINARY_OPS(RemainderTensorTensor, RemainderTensorScalar, modulo)
BINARY_OPS(PowTensorTensor, PowTensorScalar, power)
BINARY_OPS(Maximum, ClampMin, larger)
BINARY_OPS(Minimum, ClampMax, smaller)
BINARY_OPS(EqTensor, EqScalar, equal)
BINARY_OPS(NeTensor, NeScalar, unequal)
BINARY_OPS(LtTensor, LtScalar, less)
BINARY_OPS(LeTensor, LeScalar, at_most)
BINARY_OPS(GtTensor, GtScalar, greater)
BINARY_OPS(GeTensor, GeScalar, at_least)
BINARY_OPS(BitwiseAndTensor, BitwiseAndScalar, bits_of_both)
BINARY_OPS(BitwiseOrTensor, BitwiseOrScalar, bits_of_either)
ACLNN_OP(LogicalAnd, &binary<Tensor, both>)
ACLNN_OP(LogicalOr, &binary<Tensor, either>)
ACLNN_OP(InplaceMul, &binary_in_place<Tensor, times>)
ACLNN_OP(InplaceMuls, &binary_in_place<Scalar, times>)
ACLNN_OP(InplaceDiv, &binary_in_place<Tensor, divided>)
ACLNN_OP(InplaceDivs, &binary_in_place<Scalar, divided>)
ACLNN_OP(InplaceClampMax, &binary_in_place<Scalar, smaller>)
ACLNN_OP(InplaceBitwiseAndTensor, &binary_in_place<Tensor, bits_of_both>)
ACLNN_OP(InplaceBitwiseOrTensor, &binary_in_place<Tensor, bits_of_either>)
ACLNN_OP(PowScalarTensor, [](Scalar base, const Tensor& exponent, const Tensor& out) {
  map(exponent, out, [&](double x) { return power(base.value, x); });
})

ACLNN_OP(Add, &add<Tensor, Tensor, 1>)
ACLNN_OP(Adds, &add<Tensor, Scalar, 1>)
ACLNN_OP(AddV3, &add<Scalar, Tensor, 1>)
ACLNN_OP(Sub, &add<Tensor, Tensor, -1>)
ACLNN_OP(Subs, &add<Tensor, Scalar, -1>)
ACLNN_OP(InplaceAdd, &add_in_place<Tensor, 1>)
ACLNN_OP(InplaceAdds, &add_in_place<Scalar, 1>)
ACLNN_OP(InplaceSub, &add_in_place<Tensor, -1>)
ACLNN_OP(InplaceSubs, &add_in_place<Scalar, -1>)
ACLNN_OP(Rsubs, [](const Tensor& self, Scalar other, Scalar alpha, const Tensor& out) {
  add<Scalar, Tensor, -1>(other, self, alpha, out);
})

}  // namespace stand_in
