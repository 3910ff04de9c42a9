#include "transport/transport.h"

#include <ATen/ops/from_blob.h>

namespace flashcomm {

void Transport::all_gather_bytes(const void* mine, int64_t bytes, void* all, at::Device device) const {
  const at::Tensor in = at::from_blob(const_cast<void*>(mine), {bytes}, at::kChar).to(device, at::kChar, false, true);
  const at::Tensor out = in.new_empty({size() * bytes});
  all_gather(out, in)();
  at::from_blob(all, out.sizes(), at::kChar).copy_(out);
}

}  // namespace flashcomm
