// What ACLNN's handles point to. Ops read whole tensors as doubles, compute, and write whole tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace stand_in {

using Shape = std::vector<int64_t>;
using Values = std::vector<double>;

// The numbers are those of aclDataType and aclFormat.
enum class Type : int {
  kFloat = 0,
  kHalf = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 6,
  kInt64 = 9,
  kDouble = 11,
  kBool = 12,
  kBfloat16 = 27,
};
enum class Format : int { kNd = 2, kNz = 29 };

inline bool is_16_bit(Type type) {
  return type == Type::kHalf || type == Type::kBfloat16;
}

inline bool is_floating(Type type) {
  return is_16_bit(type) || type == Type::kFloat;
}

// Names only the types that matmuls take.
const char* name_of(Type type);
int64_t size_of(Type type);
int64_t product(const Shape& shape);

struct Scalar {
  double value;
};

// A view of device memory.
struct Tensor {
  Type type;
  Shape shape;
  Shape strides;
  int64_t offset = 0;
  std::byte* storage = nullptr;
  Format format = Format::kNd;
  Shape storage_shape = {};

  static Tensor contiguous(Type type, const Shape& shape, void* storage);

  int64_t dims() const { return static_cast<int64_t>(shape.size()); }
  int64_t count() const { return product(shape); }
  int64_t bytes() const { return count() * size_of(type); }
  std::byte* data() const { return storage + offset * size_of(type); }
  // A negative `dim` counts from the end, here and below.
  int64_t axis(int64_t dim) const;
  int64_t size(int64_t dim) const { return shape[axis(dim)]; }
  bool is_contiguous() const;

  Tensor expand(const Shape& to) const;
  Tensor narrow(int64_t dim, int64_t start, int64_t length) const;
  Tensor select(int64_t dim, int64_t index) const;
  Tensor unsqueeze(int64_t dim) const;
  Tensor transpose(int64_t a, int64_t b) const;
  Tensor move_to_end(int64_t dim) const;

  // In row-major order. Integers beyond 2^53 lose their low bits.
  Values read() const;
  void write(const Values& values) const;
  void fill(double value) const;
  // Broadcasts and casts. Between tensors of one type, it keeps every bit.
  void copy_from(const Tensor& source) const;
};

}  // namespace stand_in
