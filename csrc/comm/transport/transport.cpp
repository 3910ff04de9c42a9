#include "comm/transport/transport.h"

#include <ATen/ops/from_blob.h>

namespace flashcomm {

Transport::Wait Transport::all_reduce(const at::Tensor& /*in_place*/) const {
  TORCH_CHECK_NOT_IMPLEMENTED(false, name(), " only moves bytes");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): c10d wants tensors that it may change
Transport::Wait Transport::reduce_scatter(at::Tensor /*out*/, at::Tensor /*in*/) const {
  TORCH_CHECK_NOT_IMPLEMENTED(false, name(), " only moves bytes");
}

std::function<std::unique_ptr<Transport>()> Transport::opener(const std::string& /*id*/) const {
  TORCH_INTERNAL_ASSERT(false, "no back end is set up over ", name());
}

void Transport::all_gather_bytes(const void* mine, int64_t bytes, void* all, at::Device device) const {
  const at::Tensor in = at::from_blob(const_cast<void*>(mine), {bytes}, at::kChar).to(device, at::kChar, false, true);
  const at::Tensor out = in.new_empty({size() * bytes});
  all_gather(out, in)();
  at::from_blob(all, out.sizes(), at::kChar).copy_(out);
}

}  // namespace flashcomm
