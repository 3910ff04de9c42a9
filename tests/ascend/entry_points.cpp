// Compiles only if the stand-in agrees with the ACL and HCCL headers in torch_npu's wheel. The stand-in has its own
// types for handles, so functions are compared as a C caller sees them. test_headers.py writes entry_points.inc.
#include <acl/acl.h>
#include <acl/acl_op_compiler.h>
#include <hccl/hccl.h>

#include <cstddef>
#include <type_traits>

#define CANN_API  // C++ linkage, so that the stand-in's functions are others than the headers'
#include "stand_in/hccl.cpp"
#include "stand_in/legacy.cpp"
#include "stand_in/runtime.cpp"
#include "stand_in/streams.cpp"
#include "stand_in/toolkit.cpp"

namespace {

template <class T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <class Theirs, class Ours>
constexpr bool agrees() {
  using TheirTarget = std::remove_pointer_t<Theirs>;
  using OurTarget = std::remove_pointer_t<Ours>;
  if constexpr (Number<Theirs> && Number<Ours>) {
    return sizeof(Theirs) == sizeof(Ours) && std::is_floating_point_v<Theirs> == std::is_floating_point_v<Ours>;
  } else if constexpr (!std::is_pointer_v<Theirs> || !std::is_pointer_v<Ours>) {
    return std::is_void_v<Theirs> && std::is_void_v<Ours>;
  } else if constexpr (Number<TheirTarget> || std::is_pointer_v<TheirTarget>) {
    return agrees<TheirTarget, OurTarget>();
  } else {
    return true;  // a handle
  }
}

template <class TheirResult, class... Theirs, class OurResult, class... Ours>
constexpr bool same_call(TheirResult (*)(Theirs...), OurResult (*)(Ours...)) {
  if constexpr (sizeof...(Theirs) == sizeof...(Ours)) {
    return agrees<TheirResult, OurResult>() && (agrees<Theirs, Ours>() && ...);
  }
  return false;
}

template <class T>
constexpr bool kIsOutput = false;
template <class T>
constexpr bool kIsOutput<T*> = !std::is_const_v<T> && (Number<T> || std::is_pointer_v<T>);

// Whether a function that ignores its arguments and returns a status can stand in for this one.
template <class Result, class... Parameters>
constexpr bool may_ignore(Result (*)(Parameters...)) {
  return (std::is_void_v<Result> || agrees<Result, stand_in::Status>()) && !(kIsOutput<Parameters> || ...);
}
constexpr bool may_ignore(decltype(&aclAppLog)) {  // which is variadic
  return true;
}

// The comparisons can fail.
static_assert(!same_call(aclrtGetDevice, stand_in::aclrtSetDevice));
static_assert(!same_call(aclrtMalloc, stand_in::aclrtMallocHost));
static_assert(!agrees<uint64_t*, uint32_t*>() && !may_ignore(aclrtGetDevice));

#define IMPLEMENTED(name) static_assert(same_call(name, stand_in::name), #name " differs from its declaration");
#define IGNORED(name) static_assert(may_ignore(name), #name " has a result that the stand-in does not give");
#include "entry_points.inc"

template <class Ours, class Theirs>
constexpr bool same(Ours ours, Theirs theirs) {
  return static_cast<int64_t>(ours) == static_cast<int64_t>(theirs);
}

using stand_in::Config, stand_in::Format, stand_in::ReduceOp, stand_in::Type;
static_assert(same(Type::kFloat, ACL_FLOAT) && same(Type::kHalf, ACL_FLOAT16) && same(Type::kBfloat16, ACL_BF16) &&
              same(Type::kDouble, ACL_DOUBLE) && same(Type::kBool, ACL_BOOL) && same(Type::kUint8, ACL_UINT8) &&
              same(Type::kInt8, ACL_INT8) && same(Type::kInt16, ACL_INT16) && same(Type::kInt32, ACL_INT32) &&
              same(Type::kInt64, ACL_INT64));
static_assert(same(Format::kNd, ACL_FORMAT_ND) && same(Format::kNz, ACL_FORMAT_FRACTAL_NZ));
static_assert(same(ReduceOp::kSum, HCCL_REDUCE_SUM) && same(ReduceOp::kProduct, HCCL_REDUCE_PROD) &&
              same(ReduceOp::kMax, HCCL_REDUCE_MAX) && same(ReduceOp::kMin, HCCL_REDUCE_MIN));
static_assert(same(stand_in::kComplete, ACL_EVENT_RECORDED_STATUS_COMPLETE));
static_assert(same(stand_in::kHcclBadParameter, HCCL_E_PARA));
static_assert(stand_in::kRootInfoBytes == sizeof(HcclRootInfo) && stand_in::kNameBytes == COMM_NAME_MAX_LENGTH);
static_assert(offsetof(Config, buffer_megabytes) == offsetof(HcclCommConfig, hcclBufferSize) &&
              offsetof(Config, name) == offsetof(HcclCommConfig, hcclCommName));

}  // namespace
