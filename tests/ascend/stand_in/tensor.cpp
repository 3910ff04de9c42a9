#include "tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "calls.h"
#include "toolkit.h"

namespace stand_in {
namespace {

// Drops the low bits of a number, rounding to the nearest and ties to even.
uint32_t round_off(uint32_t number, uint32_t bits) {
  return (number + (1U << (bits - 1)) - 1 + ((number >> bits) & 1U)) >> bits;
}

struct Bfloat16 {
  uint16_t bits;

  explicit Bfloat16(double value)
      : bits(std::isnan(value) ? 0x7fc0 : round_off(std::bit_cast<uint32_t>(static_cast<float>(value)), 16)) {}
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }
};

struct Half {
  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kExponentShift = (127U - 15U) << 23U;
  uint16_t bits;

  explicit Half(double value) : bits((std::signbit(value) ? kSign : 0) | encode(std::abs(static_cast<float>(value)))) {}
  explicit operator double() const { return bits & kSign ? -decode(bits & ~kSign) : decode(bits); }

  static uint32_t encode(float magnitude) {
    if (std::isnan(magnitude)) return kInfinity | 0x200U;
    if (magnitude < 0x1p-14F) return std::lrint(magnitude * 0x1p24F);
    return std::min(kInfinity, round_off(std::bit_cast<uint32_t>(magnitude) - kExponentShift, 13));
  }

  static double decode(uint32_t magnitude) {
    if (magnitude >= kInfinity) return magnitude == kInfinity ? INFINITY : NAN;
    if (magnitude < 0x400) return magnitude * 0x1p-24;
    return std::bit_cast<float>((magnitude << 13U) + kExponentShift);
  }
};

// Any byte but zero is true, as uninitialised memory needs.
struct Bool {
  uint8_t byte;

  explicit Bool(double value) : byte(value != 0) {}
  explicit operator double() const { return byte != 0; }
};

template <class T>
T convert(double value) {
  if constexpr (std::is_integral_v<T>) {
    if (value >= 0x1p63) return static_cast<T>(std::numeric_limits<int64_t>::max());
    return static_cast<T>(value > -0x1p63 ? static_cast<int64_t>(value) : std::numeric_limits<int64_t>::min());
  } else {
    return static_cast<T>(value);
  }
}

// Calls `use` with the storage as an array of its type.
template <class Use>
void with_elements(Type type, std::byte* storage, const Use& use) {
  switch (type) {
    case Type::kFloat:
      return use(reinterpret_cast<float*>(storage));
    case Type::kHalf:
      return use(reinterpret_cast<Half*>(storage));
    case Type::kInt8:
      return use(reinterpret_cast<int8_t*>(storage));
    case Type::kInt32:
      return use(reinterpret_cast<int32_t*>(storage));
    case Type::kUint8:
      return use(reinterpret_cast<uint8_t*>(storage));
    case Type::kInt16:
      return use(reinterpret_cast<int16_t*>(storage));
    case Type::kInt64:
      return use(reinterpret_cast<int64_t*>(storage));
    case Type::kDouble:
      return use(reinterpret_cast<double*>(storage));
    case Type::kBool:
      return use(reinterpret_cast<Bool*>(storage));
    case Type::kBfloat16:
      return use(reinterpret_cast<Bfloat16*>(storage));
  }
  unimplemented("aclDataType " + std::to_string(static_cast<int>(type)));
}

// An NZ matrix is stored in small tiles, a column of tiles after another: [tile columns, tile rows, height, width].
// Its view has the strides of the plain matrix, so the larger stride is the length of a row.
void move_into_tiles(const Tensor& tensor, Shape& positions) {
  if (tensor.dims() != 2 || tensor.storage_shape.size() != 4) unimplemented("NZ for anything but a matrix");
  const int64_t columns = std::ranges::max(tensor.strides);
  const int64_t padded_rows = tensor.storage_shape[1] * tensor.storage_shape[2];
  const int64_t width = tensor.storage_shape[3];
  for (int64_t& position : positions) {
    const int64_t row = position / columns;
    const int64_t column = position % columns;
    position = (column / width * padded_rows + row) * width + column % width;
  }
}

// Where in the storage each element lies, in row-major order.
Shape positions_of(const Tensor& tensor) {
  Shape positions{tensor.offset};
  for (int64_t dim = 0; dim < tensor.dims(); ++dim) {
    Shape finer;
    finer.reserve(positions.size() * tensor.shape[dim]);
    for (const int64_t start : positions) {
      for (int64_t i = 0; i < tensor.shape[dim]; ++i) finer.push_back(start + i * tensor.strides[dim]);
    }
    positions = std::move(finer);
  }
  if (tensor.format == Format::kNz) move_into_tiles(tensor, positions);
  return positions;
}

}  // namespace

const char* name_of(Type type) {
  switch (type) {
    case Type::kFloat:
      return "fp32";
    case Type::kHalf:
      return "fp16";
    case Type::kBfloat16:
      return "bf16";
    case Type::kInt8:
      return "int8";
    default:
      return "other";
  }
}

int64_t size_of(Type type) {
  int64_t size = 0;
  with_elements(type, nullptr, [&]<class T>(T*) { size = sizeof(T); });
  return size;
}

int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Tensor Tensor::contiguous(Type type, const Shape& shape, void* storage) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim > 1; --dim) strides[dim - 2] = strides[dim - 1] * shape[dim - 1];
  return {.type = type, .shape = shape, .strides = strides, .storage = static_cast<std::byte*>(storage)};
}

int64_t Tensor::axis(int64_t dim) const {
  require(-dims() <= dim && dim < dims(), "no dimension " + std::to_string(dim) + " in " + to_string(shape));
  return dim < 0 ? dim + dims() : dim;
}

bool Tensor::is_contiguous() const {
  if (count() == 0) return true;
  const Shape dense = contiguous(type, shape, storage).strides;
  for (int64_t dim = 0; dim < dims(); ++dim) {
    if (shape[dim] > 1 && strides[dim] != dense[dim]) return false;
  }
  return true;
}

Tensor Tensor::expand(const Shape& to) const {
  Tensor view = *this;
  while (view.shape.size() < to.size()) view = view.unsqueeze(0);
  for (size_t dim = 0; dim < to.size(); ++dim) {
    if (view.shape[dim] != 1 || to[dim] == 1) continue;
    view.shape[dim] = to[dim];
    view.strides[dim] = 0;
  }
  if (view.shape != to) throw Refusal(to_string(shape) + " does not broadcast to " + to_string(to));
  return view;
}

Tensor Tensor::narrow(int64_t dim, int64_t start, int64_t length) const {
  if (start < 0 || length < 0 || start + length > size(dim)) {
    throw Refusal("index " + std::to_string(start) + " is outside a dimension of size " + std::to_string(size(dim)));
  }
  Tensor view = *this;
  view.offset += start * strides[axis(dim)];
  view.shape[axis(dim)] = length;
  return view;
}

Tensor Tensor::select(int64_t dim, int64_t index) const {
  Tensor view = narrow(dim, index, 1);
  view.shape.erase(view.shape.begin() + axis(dim));
  view.strides.erase(view.strides.begin() + axis(dim));
  return view;
}

Tensor Tensor::unsqueeze(int64_t dim) const {
  const int64_t at = dim < 0 ? dim + dims() + 1 : dim;
  Tensor view = *this;
  view.shape.insert(view.shape.begin() + at, 1);
  view.strides.insert(view.strides.begin() + at, 0);
  return view;
}

Tensor Tensor::transpose(int64_t a, int64_t b) const {
  Tensor view = *this;
  std::swap(view.shape[axis(a)], view.shape[axis(b)]);
  std::swap(view.strides[axis(a)], view.strides[axis(b)]);
  return view;
}

Tensor Tensor::move_to_end(int64_t dim) const {
  if (shape.empty()) return unsqueeze(0);
  Tensor view = *this;
  for (int64_t at = axis(dim); at + 1 < dims(); ++at) view = view.transpose(at, at + 1);
  return view;
}

Values Tensor::read() const {
  const Shape positions = positions_of(*this);
  Values values(positions.size());
  with_elements(type, storage, [&](const auto* elements) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(elements[positions[i]]);
  });
  return values;
}

void Tensor::write(const Values& values) const {
  if (std::ssize(values) != count()) throw Refusal("the output's shape, " + to_string(shape) + ", is not the result's");
  const Shape positions = positions_of(*this);
  with_elements(type, storage, [&]<class T>(T* elements) {
    for (size_t i = 0; i < values.size(); ++i) elements[positions[i]] = convert<T>(values[i]);
  });
}

void Tensor::fill(double value) const {
  write(Values(count(), value));
}

void Tensor::copy_from(const Tensor& source) const {
  if (source.type != type) return write(source.expand(shape).read());
  const Shape from = positions_of(source.expand(shape));
  const Shape to = positions_of(*this);
  const int64_t size = size_of(type);
  for (size_t i = 0; i < to.size(); ++i) std::memmove(storage + to[i] * size, source.storage + from[i] * size, size);
}

CANN_API Tensor* aclCreateTensor(const int64_t* shape, uint64_t dims, Type type, const int64_t* strides, int64_t offset,
                                 Format format, const int64_t* storage_shape, uint64_t storage_dims, void* storage) {
  return new Tensor{.type = type,
                    .shape = {shape, shape + dims},
                    .strides = {strides, strides + dims},
                    .offset = offset,
                    .storage = static_cast<std::byte*>(storage),
                    .format = format,
                    .storage_shape = {storage_shape, storage_shape + storage_dims}};
}

CANN_API Scalar* aclCreateScalar(void* value, Type type) {
  return new Scalar{Tensor::contiguous(type, {}, value).read()[0]};
}

CANN_API Shape* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return new Shape(values, values + count);
}

// The list takes over its tensors' handles.
CANN_API std::vector<Tensor>* aclCreateTensorList(const Tensor* const* tensors, uint64_t count) {
  auto* list = new std::vector<Tensor>;
  for (uint64_t i = 0; i < count; ++i) {
    list->push_back(*tensors[i]);
    delete tensors[i];
  }
  return list;
}

template <class Handle>
static Status destroy(const Handle* handle) {
  delete handle;
  return kSuccess;
}

CANN_API Status aclDestroyTensor(const Tensor* tensor) {
  return destroy(tensor);
}
CANN_API Status aclDestroyScalar(const Scalar* scalar) {
  return destroy(scalar);
}
CANN_API Status aclDestroyIntArray(const Shape* array) {
  return destroy(array);
}
CANN_API Status aclDestroyTensorList(const std::vector<Tensor>* list) {
  return destroy(list);
}

}  // namespace stand_in
