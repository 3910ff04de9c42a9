// The part of UCX's C interface that we call. UCX is loaded at run time and is not needed to build, so its binary
// interface, which it keeps stable, is declared here. tests/ucx/abi.cpp holds this against UCX's own headers.
//
// UCX reads only the fields that a structure's mask names, so each is declared only up to the last that we set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flashcomm::ucx {

struct Context;
struct Worker;
struct Endpoint;

enum class Status : int8_t { kOk = 0, kInProgress = 1, kBusy = -15, kLastError = -100 };

// The oldest release that has all of this.
inline constexpr unsigned kApiMajor = 1, kApiMinor = 12;

struct ContextParams {
  static constexpr uint64_t kWakeup = 1 << 4, kActiveMessages = 1 << 6;
  uint64_t mask = 1 << 0;
  uint64_t features = kWakeup | kActiveMessages;
};

struct WorkerParams {
  uint64_t mask = 1 << 0;
  int thread_mode = 1;  // any thread, one at a time
};

struct EndpointParams {
  uint64_t mask = 1 << 0 | 1 << 1 | 1 << 2;
  const void* address = nullptr;
  int error_mode = 1;  // the loss of the peer is reported
  void (*on_error)(void* argument, Endpoint* endpoint, Status status) = nullptr;
  void* argument = nullptr;
};

struct HandlerParams {
  uint64_t mask = 1 << 0 | 1 << 1 | 1 << 2 | 1 << 3;
  unsigned id = 0;
  uint32_t flags = 1 << 0;  // whole messages
  Status (*on_message)(void* argument, const void* header, size_t header_bytes, void* data, size_t bytes,
                       const void* attributes) = nullptr;
  void* argument = nullptr;
};

struct RequestParams {
  static constexpr uint32_t kCallback = 1 << 1, kArgument = 1 << 2, kFlags = 1 << 4;
  static constexpr uint32_t kEager = 1 << 1;  // the data goes at once, with no round trip to ask for room
  uint32_t mask = 0;
  uint32_t flags = 0;
  void* request = nullptr;
  void (*on_done)(void* request, Status status, void* argument) = nullptr;
  uint64_t datatype = 0;
  void* argument = nullptr;
};

// A call that starts an operation returns null if it is done, an error's status, or else a request.
inline bool is_request(const void* result) {
  return result != nullptr && reinterpret_cast<uintptr_t>(result) < static_cast<uintptr_t>(Status::kLastError);
}

// Each is the function of its name with "ucp_" in front.
struct Api {
  Status (*init_version)(unsigned major, unsigned minor, const ContextParams*, const void* config, Context**);
  void (*cleanup)(Context*);
  void (*get_version)(unsigned* major, unsigned* minor, unsigned* release);
  Status (*worker_create)(Context*, const WorkerParams*, Worker**);
  void (*worker_destroy)(Worker*);
  Status (*worker_get_address)(Worker*, void** address, size_t* bytes);
  void (*worker_release_address)(Worker*, void* address);
  Status (*worker_set_am_recv_handler)(Worker*, const HandlerParams*);
  unsigned (*worker_progress)(Worker*);
  Status (*worker_get_efd)(Worker*, int* descriptor);
  Status (*worker_arm)(Worker*);
  Status (*ep_create)(Worker*, const EndpointParams*, Endpoint**);
  void* (*am_send_nbx)(Endpoint*, unsigned id, const void* header, size_t header_bytes, const void* data, size_t bytes,
                       const RequestParams*);
  void (*request_free)(void* request);
  const char* (*status_string)(Status);  // ucs_status_string
};

}  // namespace flashcomm::ucx
