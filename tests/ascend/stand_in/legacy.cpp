// The interface that came before ACLNN. torch_npu still changes formats through it, on older toolkits and chips.
#include <cstring>
#include <string_view>

#include "calls.h"
#include "streams.h"
#include "tensor.h"
#include "toolkit.h"

namespace stand_in {
namespace {

constexpr std::string_view kJitCompilation = "disable";

struct Buffer {
  void* memory;
};

Tensor with_memory(Tensor description, const Buffer& buffer) {
  description.storage = static_cast<std::byte*>(buffer.memory);
  return description;
}

}  // namespace

// The only option that torch_npu reads is whether ops are compiled just in time.
CANN_API size_t aclGetCompileoptSize(int /*option*/) {
  return kJitCompilation.size() + 1;
}

CANN_API Status aclGetCompileopt(int /*option*/, char* value, size_t /*room*/) {
  value[kJitCompilation.copy(value, kJitCompilation.size())] = '\0';
  return kSuccess;
}

// A description is a tensor without memory.
CANN_API Tensor* aclCreateTensorDesc(Type type, int dims, const int64_t* shape, Format /*format*/) {
  return new Tensor(Tensor::contiguous(type, {shape, shape + dims}, nullptr));
}

CANN_API Status aclSetTensorFormat(Tensor* description, Format format) {
  description->format = format;
  return kSuccess;
}

CANN_API Status aclSetTensorShape(Tensor* description, int dims, const int64_t* shape) {
  description->storage_shape.assign(shape, shape + dims);
  return kSuccess;
}

CANN_API void aclDestroyTensorDesc(const Tensor* description) {
  delete description;
}
CANN_API Buffer* aclCreateDataBuffer(void* memory, size_t /*bytes*/) {
  return new Buffer{memory};
}

CANN_API Status aclDestroyDataBuffer(const Buffer* buffer) {
  delete buffer;
  return kSuccess;
}

// Names and attributes are dropped, so that an unknown op gets as far as being named below.
CANN_API void* aclopCreateAttr() {
  return nullptr;
}
ACCEPTED(aclopDestroyAttr)
ACCEPTED(aclopSetAttrBool)
ACCEPTED(aclopSetAttrDataType)
ACCEPTED(aclopSetAttrFloat)
ACCEPTED(aclopSetAttrInt)
ACCEPTED(aclopSetAttrListInt)
ACCEPTED(aclopSetAttrString)
ACCEPTED(aclSetTensorDescName)
ACCEPTED(aclSetTensorPlaceMent)

CANN_API Status aclopCompileAndExecute(const char* op, int /*input_count*/, const Tensor* const* inputs,
                                       const Buffer* const* input_buffers, int /*output_count*/,
                                       const Tensor* const* outputs, const Buffer* const* output_buffers,
                                       const void* /*attributes*/, int /*engine*/, int /*mode*/, const char* /*path*/,
                                       const Stream* stream) {
  if (std::strcmp(op, "Identity") != 0) unimplemented(std::string("the legacy op ") + op);
  record(__func__, Details().text("op", op));
  const Tensor from = with_memory(*inputs[0], *input_buffers[0]);
  const Tensor to = with_memory(*outputs[0], *output_buffers[0]);
  return guarded(__func__, kBadParameter, [&] { launch(stream, [=] { to.copy_from(from); }); });
}

}  // namespace stand_in
