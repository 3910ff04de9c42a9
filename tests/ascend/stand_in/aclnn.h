// ACLNN_OP(Name, function) exports a C++ function as the pair aclnnNameGetWorkspaceSize and aclnnName:
//
//   ACLNN_OP(InplaceFillScalar, [](const Tensor& self, Scalar value) { self.fill(value.value); })
//
// The parameters are the op's own, in the order of its EXEC_NPU_CMD in op-plugin: Tensor, Scalar, Shape (an array of
// integers), std::vector<Tensor>, std::string, std::optional of any of those where the handle may be null, and numbers.
// A function that returns nothing runs at launch. One that returns a Plan runs in the first phase, where it can refuse.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include "calls.h"
#include "streams.h"
#include "tensor.h"
#include "toolkit.h"

namespace stand_in {

using OptionalTensor = std::optional<Tensor>;

// An aclOpExecutor.
struct Plan {
  Details details;
  Kernel kernel;
};

inline Details describe_input(const Tensor& x) {
  return Details().text("x_type", name_of(x.type)).numbers("x_shape", x.shape).numbers("x_strides", x.strides);
}

// How a parameter of type T arrives from C.
template <class T>
struct Parameter {
  using C = const T*;
  static T from(C handle) {
    require(handle != nullptr, "a required argument is null");
    return *handle;
  }
};

template <class T>
  requires std::is_scalar_v<T>
struct Parameter<T> {
  using C = T;
  static T from(C value) { return value; }
};

template <class T>
struct Parameter<std::optional<T>> {
  using C = const T*;
  static std::optional<T> from(C handle) { return handle ? std::optional(*handle) : std::nullopt; }
};

template <>
struct Parameter<std::string> {
  using C = const char*;
  static std::string from(C text) { return text ? text : ""; }
};

template <const char* kEntry, auto kFunction>
struct FirstPhase;

template <const char* kEntry, class Result, class... Ts, Result (*kFunction)(Ts...)>
struct FirstPhase<kEntry, kFunction> {
  static Status call(typename Parameter<std::decay_t<Ts>>::C... arguments, uint64_t* workspace_bytes, Plan** plan) {
    *workspace_bytes = 0;
    return guarded(kEntry, kBadParameter,
                   [&] { *plan = new Plan(make_plan(Parameter<std::decay_t<Ts>>::from(arguments)...)); });
  }

  static Plan make_plan(const std::decay_t<Ts>&... arguments) {
    if constexpr (std::is_void_v<Result>) {
      return {{}, [=] { kFunction(arguments...); }};
    } else {
      return kFunction(arguments...);
    }
  }
};

inline Status second_phase(const char* entry, Plan* plan, const Stream* stream) {
  const std::unique_ptr<Plan> owned(plan);
  record(entry, plan->details);
  return guarded(entry, kBadParameter, [&] { launch(stream, plan->kernel); });
}

}  // namespace stand_in

// A template cannot have a C name, so the first phase is an indirect function, which dlsym resolves to the template.
#define ACLNN_OP(name, ...)                                                              \
  static constexpr char kEntry##name[] = "aclnn" #name;                                  \
  static constexpr auto kFunction##name = +(__VA_ARGS__);                                \
  extern "C" void* resolve##name() {                                                     \
    return reinterpret_cast<void*>(&FirstPhase<kEntry##name, kFunction##name>::call);    \
  }                                                                                      \
  CANN_API void aclnn##name##GetWorkspaceSize() __attribute__((ifunc("resolve" #name))); \
  CANN_API Status aclnn##name(void*, uint64_t, Plan* plan, const Stream* stream) {       \
    return second_phase(kEntry##name, plan, stream);                                     \
  }
