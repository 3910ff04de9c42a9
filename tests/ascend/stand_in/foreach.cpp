// Ops on lists of tensors, which npugraph_ex and vllm-ascend's compiler passes call.
#include "aclnn.h"

namespace stand_in {

using Tensors = std::vector<Tensor>;

ACLNN_OP(ForeachCopy, [](const Tensors& sources, const Tensors& outs) {
  for (size_t i = 0; i < outs.size(); ++i) outs[i].copy_from(sources.at(i));
})

ACLNN_OP(ForeachAddListV2, [](const Tensors& selves, const Tensors& others, Scalar alpha, const Tensors& outs) {
  for (size_t i = 0; i < outs.size(); ++i) {
    const Values added = others.at(i).read();
    Values values = selves.at(i).read();
    for (size_t j = 0; j < values.size(); ++j) values[j] += alpha.value * added.at(j);
    outs[i].write(values);
  }
})

}  // namespace stand_in
