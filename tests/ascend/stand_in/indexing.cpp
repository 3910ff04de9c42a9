// Ops that pick and place elements.
#include <algorithm>

#include "aclnn.h"

namespace stand_in {
namespace {

constexpr int64_t kTileHeight = 16;
constexpr int64_t kTileBytesAcross = 32;

Shape read_indices(const Tensor& indices) {
  const Values values = indices.read();
  return {values.begin(), values.end()};
}

void index_select(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& out) {
  int64_t next = 0;
  for (const int64_t chosen : read_indices(index)) out.select(dim, next++).copy_from(self.select(dim, chosen));
}

void index_add(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha,
               const Tensor& out) {
  out.copy_from(self);
  int64_t next = 0;
  for (const int64_t chosen : read_indices(index)) {
    const Tensor slice = out.select(dim, chosen);
    const Values added = source.select(dim, next++).read();
    Values values = slice.read();
    for (size_t i = 0; i < values.size(); ++i) values[i] += alpha.value * added.at(i);
    slice.write(values);
  }
}

// Zeroes one side of a diagonal, in each matrix of a batch.
template <bool kKeepUpper>
void triangle(const Tensor& self, int64_t diagonal, const Tensor& out) {
  out.copy_from(self);
  const int64_t columns = out.size(-1);
  for (int64_t row = 0; row < out.size(-2); ++row) {
    const int64_t edge = std::clamp<int64_t>(row + diagonal + (kKeepUpper ? 0 : 1), 0, columns);
    const Tensor line = out.select(-2, row);
    (kKeepUpper ? line.narrow(-1, 0, edge) : line.narrow(-1, edge, columns - edge)).fill(0);
  }
}

// self[:, ..., i, j]: whole dimensions, for which torch_npu passes empty tensors, and then indices that broadcast.
void index(const Tensor& self, const std::vector<Tensor>& indices, const Tensor& out) {
  if (out.count() == 0) return;
  int64_t whole = 0;
  while (indices.at(whole).count() == 0) ++whole;
  const int64_t trailing = self.dims() - std::ssize(indices);
  const Shape broadcast(out.shape.begin() + whole, out.shape.end() - trailing);
  std::vector<Shape> chosen;
  for (size_t i = whole; i < indices.size(); ++i) {
    if (indices[i].count() == 0 || indices[i].type == Type::kBool) unimplemented("aclnnIndex with a mask or a gap");
    chosen.push_back(read_indices(indices[i].expand(broadcast)));
  }
  Shape flat(out.shape.begin(), out.shape.begin() + whole);
  flat.push_back(product(broadcast));
  flat.insert(flat.end(), out.shape.end() - trailing, out.shape.end());
  const Tensor rows = Tensor::contiguous(out.type, flat, out.data());
  for (int64_t i = 0; i < product(broadcast); ++i) {
    Tensor source = self;
    for (const Shape& along : chosen) {
      source = source.select(whole, along[i] < 0 ? along[i] + source.size(whole) : along[i]);
    }
    rows.select(whole, i).copy_from(source);
  }
}

}  // namespace

ACLNN_OP(IndexSelect, &index_select)
ACLNN_OP(IndexAdd, &index_add)
ACLNN_OP(Index, &index)
ACLNN_OP(Triu, &triangle<true>)
ACLNN_OP(Tril, &triangle<false>)

ACLNN_OP(Embedding, [](const Tensor& table, const Tensor& indices, const Tensor& out) {
  index_select(table, 0, indices, Tensor::contiguous(out.type, {indices.count(), table.size(1)}, out.data()));
})

ACLNN_OP(Gather, [](const Tensor& self, int64_t dim, const Tensor& indices, const Tensor& out) {
  Tensor source = self;
  for (int64_t other = 0; other < self.dims(); ++other) {
    if (other != self.axis(dim)) source = source.narrow(other, 0, indices.size(other));
  }
  const Values lines = source.move_to_end(dim).read();
  Values values = indices.move_to_end(dim).read();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const auto chosen = static_cast<int64_t>(values[i]);
    require(0 <= chosen && chosen < self.size(dim), "an index is out of range");
    values[i] = lines[i / indices.size(dim) * self.size(dim) + chosen];
  }
  out.move_to_end(dim).write(values);
})

ACLNN_OP(Cat, [](const std::vector<Tensor>& parts, int64_t dim, const Tensor& out) {
  int64_t start = 0;
  for (const Tensor& part : parts) {
    if (part.count() == 0) continue;
    out.narrow(dim, start, part.size(dim)).copy_from(part);
    start += part.size(dim);
  }
})

ACLNN_OP(Stack, [](const std::vector<Tensor>& parts, int64_t dim, const Tensor& out) {
  for (int64_t i = 0; i < std::ssize(parts); ++i) out.select(dim, i).copy_from(parts[i]);
})

ACLNN_OP(Repeat, [](const Tensor& self, const Shape& repeats, const Tensor& out) {
  Tensor source = self;
  while (source.shape.size() < repeats.size()) source = source.unsqueeze(0);
  for (int64_t dim = source.dims() - 1; dim >= 0; --dim) {
    source = source.unsqueeze(dim);
    source.shape[dim] = repeats[dim];
  }
  Tensor::contiguous(out.type, source.shape, out.data()).copy_from(source);
})

ACLNN_OP(RepeatInterleaveIntWithDim,
         [](const Tensor& self, int64_t repeats, int64_t dim, int64_t /*out_size*/, const Tensor& out) {
           for (int64_t i = 0; i < out.size(dim); ++i) out.select(dim, i).copy_from(self.select(dim, i / repeats));
         })

// `pad` has the amounts before and after each dimension, the last dimension first. A negative amount cuts.
ACLNN_OP(ConstantPadNd, [](const Tensor& self, const Shape& pad, Scalar value, const Tensor& out) {
  out.fill(value.value);
  Tensor from = self;
  Tensor to = out;
  for (int64_t i = 0; 2 * i < std::ssize(pad); ++i) {
    const int64_t cut = std::max<int64_t>(-pad[2 * i], 0);
    const int64_t kept = self.size(-1 - i) - cut + std::min<int64_t>(pad[2 * i + 1], 0);
    from = from.narrow(-1 - i, cut, kept);
    to = to.narrow(-1 - i, pad[2 * i] + cut, kept);
  }
  to.copy_from(from);
})

ACLNN_OP(NpuFormatCast, [](const Tensor& self, const Tensor& out) { out.copy_from(self); })

// The caller frees the shape with delete[].
CANN_API Status aclnnNpuFormatCastCalculateSizeAndFormat(const Tensor* self, Format wanted, Type type,
                                                         int64_t** storage_shape, uint64_t* dims, Format* format) {
  Shape shape = self->shape;
  if (wanted == Format::kNz) {
    if (self->dims() != 2) unimplemented("NZ for anything but a matrix");
    const int64_t width = kTileBytesAcross / size_of(type);
    shape = {(shape[1] + width - 1) / width, (shape[0] + kTileHeight - 1) / kTileHeight, kTileHeight, width};
  }
  *storage_shape = new int64_t[shape.size()];
  std::ranges::copy(shape, *storage_shape);
  *dims = shape.size();
  *format = wanted;
  return kSuccess;
}

}  // namespace stand_in
