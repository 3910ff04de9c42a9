// Compiles only if csrc/comm/backends/ucx/api.h agrees with UCX's own headers.
#include <ucp/api/ucp.h>

#include <type_traits>

#include "comm/backends/ucx/api.h"

namespace flashcomm::ucx {
namespace {

// Whether two types are passed alike: any two pointers to data, or functions or integers of one form.
template <typename Ours, typename Theirs>
constexpr bool kAlike = [] {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return std::is_same_v<Ours, Theirs>;
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}();

template <typename Result, typename... Arguments, typename TheirResult, typename... TheirArguments>
constexpr bool kAlike<Result (*)(Arguments...), TheirResult (*)(TheirArguments...)> =
    kAlike<Result, TheirResult> && (kAlike<Arguments, TheirArguments> && ...);

#define FIELD(Ours, ours, Theirs, theirs)                           \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                kAlike<decltype(Ours{}.ours), decltype(Theirs{}.theirs)>)
#define FUNCTION(name) static_assert(kAlike<decltype(Api::name), decltype(&ucp_##name)>)

static_assert(kAlike<Status, ucs_status_t> && static_cast<int>(Status::kOk) == UCS_OK);
static_assert(static_cast<int>(Status::kBusy) == UCS_ERR_BUSY && static_cast<int>(Status::kLastError) == UCS_ERR_LAST);
static_assert(kApiMajor == UCP_API_MAJOR && kApiMinor <= UCP_API_MINOR);

FIELD(ContextParams, mask, ucp_params_t, field_mask);
FIELD(ContextParams, features, ucp_params_t, features);
static_assert(ContextParams{}.mask == UCP_PARAM_FIELD_FEATURES);
static_assert(ContextParams{}.features == (UCP_FEATURE_AM | UCP_FEATURE_WAKEUP));

FIELD(WorkerParams, mask, ucp_worker_params_t, field_mask);
FIELD(WorkerParams, thread_mode, ucp_worker_params_t, thread_mode);
static_assert(WorkerParams{}.mask == UCP_WORKER_PARAM_FIELD_THREAD_MODE);
static_assert(WorkerParams{}.thread_mode == UCS_THREAD_MODE_SERIALIZED);

FIELD(EndpointParams, mask, ucp_ep_params_t, field_mask);
FIELD(EndpointParams, address, ucp_ep_params_t, address);
FIELD(EndpointParams, error_mode, ucp_ep_params_t, err_mode);
FIELD(EndpointParams, on_error, ucp_ep_params_t, err_handler.cb);
FIELD(EndpointParams, argument, ucp_ep_params_t, err_handler.arg);
static_assert(EndpointParams{}.mask == (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                        UCP_EP_PARAM_FIELD_ERR_HANDLER));
static_assert(EndpointParams{}.error_mode == UCP_ERR_HANDLING_MODE_PEER);

FIELD(HandlerParams, mask, ucp_am_handler_param_t, field_mask);
FIELD(HandlerParams, id, ucp_am_handler_param_t, id);
FIELD(HandlerParams, flags, ucp_am_handler_param_t, flags);
FIELD(HandlerParams, on_message, ucp_am_handler_param_t, cb);
FIELD(HandlerParams, argument, ucp_am_handler_param_t, arg);
static_assert(HandlerParams{}.mask == (UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG));
static_assert(HandlerParams{}.flags == UCP_AM_FLAG_WHOLE_MSG);

FIELD(RequestParams, mask, ucp_request_param_t, op_attr_mask);
FIELD(RequestParams, flags, ucp_request_param_t, flags);
FIELD(RequestParams, on_done, ucp_request_param_t, cb.send);
FIELD(RequestParams, argument, ucp_request_param_t, user_data);
static_assert(RequestParams::kCallback == UCP_OP_ATTR_FIELD_CALLBACK &&
              RequestParams::kFlags == UCP_OP_ATTR_FIELD_FLAGS);
static_assert(RequestParams::kArgument == UCP_OP_ATTR_FIELD_USER_DATA &&
              RequestParams::kEager == UCP_AM_SEND_FLAG_EAGER);

FUNCTION(init_version);
FUNCTION(cleanup);
FUNCTION(get_version);
FUNCTION(worker_create);
FUNCTION(worker_destroy);
FUNCTION(worker_get_address);
FUNCTION(worker_release_address);
FUNCTION(worker_set_am_recv_handler);
FUNCTION(worker_progress);
FUNCTION(worker_get_efd);
FUNCTION(worker_arm);
FUNCTION(ep_create);
FUNCTION(am_send_nbx);
FUNCTION(request_free);
static_assert(kAlike<decltype(Api::status_string), decltype(&ucs_status_string)>);

}  // namespace
}  // namespace flashcomm::ucx
