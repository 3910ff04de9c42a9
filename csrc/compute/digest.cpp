#include "compute/digest.h"

#include "common/digest.h"

namespace flashcomm {

uint64_t digest_of(const at::Tensor& tensor, uint64_t seed) {
  if (!tensor.defined()) return seed;
  seed = mix_digest(seed, static_cast<uint64_t>(tensor.scalar_type()));
  for (const int64_t size : tensor.sizes()) seed = mix_digest(seed, size);
  if (tensor.is_meta()) return seed;
  const at::Tensor dense = tensor.is_cpu() && tensor.is_contiguous() ? tensor : tensor.cpu().contiguous();
  return digest_of_bytes(dense.const_data_ptr(), dense.nbytes(), seed);
}

}  // namespace flashcomm
