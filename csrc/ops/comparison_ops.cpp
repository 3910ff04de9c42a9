// The private ops with which the Python package compares values across ranks.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "comm/group/registry.h"
#include "compute/digest.h"

namespace flashcomm {
namespace {

// Group::expect_equal, or Group::compare_calls if `at_once`, in the group for the device of `like`. The result holds
// nothing: with `after`, it gives the op its place among the collectives of a compiled graph.
// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
at::Tensor expect_equal(const at::Tensor& like, at::TensorList tensors, c10::SymInt note, std::string_view name,
                        bool at_once, const std::optional<at::Tensor>& /*after*/) {
  if (!like.is_meta()) {
    with_group(name, like.device(),
               [&](Group& group) { at_once ? group.compare_calls() : group.expect_equal(tensors, note.expect_int()); });
  }
  return at::empty({1}, like.options());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def("_digest(Tensor x) -> int", [](const at::Tensor& x) { return static_cast<int64_t>(digest_of(x)); });
  library.def(
      "_expect_equal(Tensor like, Tensor[] tensors, SymInt note, str group_name, *, bool at_once=False, "
      "Tensor? after=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("_expect_equal", c10::DispatchKey::CompositeExplicitAutograd, expect_equal);
  library.impl("_expect_equal", c10::DispatchKey::Meta, expect_equal);
  library.impl("_expect_equal", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace flashcomm
