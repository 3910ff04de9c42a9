// The private ops with which the Python package compares values across ranks.
#include <torch/library.h>

#include "comm/group/registry.h"
#include "compute/digest.h"

namespace flashcomm {

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def("_digest(Tensor x) -> int", [](const at::Tensor& x) { return static_cast<int64_t>(digest_of(x)); });
  library.def("_expect_equal(Tensor[] tensors, int note, str group_name, Device device) -> ()",
              [](at::TensorList tensors, int64_t note, std::string_view name, at::Device device) {
                with_group(name, device, [&](Group& group) { group.expect_equal(tensors, note); });
              });
}

}  // namespace flashcomm
