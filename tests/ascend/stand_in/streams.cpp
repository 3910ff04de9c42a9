// Streams, events and graph capture.
#include "streams.h"

#include <map>
#include <mutex>
#include <vector>

#include "calls.h"
#include "toolkit.h"

namespace stand_in {

struct Stream {
  int32_t id;
};

struct Graph {
  uint32_t id;
  std::vector<Kernel> kernels;
};

struct Event {
  const Stream* recorded_on = nullptr;
};

namespace {

constexpr int kComplete = 1;

std::mutex streams_mutex;
int32_t streams_made = 0;
uint32_t graphs_made = 0;
std::map<const Stream*, Graph*> captures;

Graph* capture_of(const Stream* stream) {
  const std::lock_guard lock(streams_mutex);
  const auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

Status synchronize(const char* entry) {
  record(entry);
  return guarded(entry, kStreamIsCaptured, require_no_capture);
}

}  // namespace

void launch(const Stream* stream, const Kernel& kernel) {
  if (Graph* graph = capture_of(stream)) {
    const std::lock_guard lock(streams_mutex);
    graph->kernels.push_back(kernel);
  } else {
    kernel();
  }
}

void require_no_capture() {
  const std::lock_guard lock(streams_mutex);
  require(captures.empty(), "not allowed during graph capture");
}

CANN_API Status aclrtCreateStream(Stream** stream) {
  const std::lock_guard lock(streams_mutex);
  *stream = new Stream{streams_made++};
  return kSuccess;
}

CANN_API Status aclrtCreateStreamWithConfig(Stream** stream, uint32_t /*priority*/, uint32_t /*flags*/) {
  return aclrtCreateStream(stream);
}

CANN_API Status aclrtDestroyStream(Stream* stream) {
  delete stream;
  return kSuccess;
}

CANN_API Status aclrtDestroyStreamForce(Stream* stream) {
  return aclrtDestroyStream(stream);
}

CANN_API Status aclrtStreamGetId(const Stream* stream, int32_t* id) {
  *id = stream ? stream->id : -1;
  return kSuccess;
}

CANN_API Status aclrtStreamQuery(const Stream*, int* status) {
  *status = 0;  // Complete, in the numbering that streams use.
  return kSuccess;
}

CANN_API Status aclrtSynchronizeStream(const Stream*) {
  return synchronize(__func__);
}
CANN_API Status aclrtSynchronizeStreamWithTimeout(const Stream*, int32_t) {
  return synchronize(__func__);
}
CANN_API Status aclrtSynchronizeDevice() {
  return synchronize(__func__);
}
CANN_API Status aclrtSynchronizeDeviceWithTimeout(int32_t) {
  return synchronize(__func__);
}
CANN_API Status aclrtSynchronizeEvent(const Event*) {
  return synchronize(__func__);
}

CANN_API Status aclrtCreateEventWithFlag(Event** event, uint32_t /*flags*/) {
  *event = new Event;
  return kSuccess;
}

CANN_API Status aclrtCreateEventExWithFlag(Event** event, uint32_t flags) {
  return aclrtCreateEventWithFlag(event, flags);
}

CANN_API Status aclrtDestroyEvent(Event* event) {
  delete event;
  return kSuccess;
}

CANN_API Status aclrtRecordEvent(Event* event, const Stream* stream) {
  event->recorded_on = capture_of(stream) ? stream : nullptr;
  return kSuccess;
}

CANN_API Status aclrtResetEvent(Event*, const Stream*) {
  return kSuccess;
}

// A stream that waits for a captured event joins the capture, as HCCL's own stream does.
CANN_API Status aclrtStreamWaitEvent(const Stream* stream, const Event* event) {
  if (Graph* graph = capture_of(event->recorded_on)) {
    const std::lock_guard lock(streams_mutex);
    captures[stream] = graph;
  }
  return kSuccess;
}

CANN_API Status aclrtQueryEventStatus(const Event*, int* status) {
  *status = kComplete;
  return kSuccess;
}

CANN_API Status aclmdlRICaptureBegin(const Stream* stream, int /*mode*/) {
  record(__func__);
  const std::lock_guard lock(streams_mutex);
  captures[stream] = new Graph{++graphs_made, {}};
  return kSuccess;
}

CANN_API Status aclmdlRICaptureGetInfo(const Stream* stream, int* active, Graph** graph) {
  Graph* found = capture_of(stream);
  if (active) *active = found != nullptr;
  if (graph) *graph = found;
  return kSuccess;
}

CANN_API Status aclmdlRICaptureEnd(const Stream* stream, Graph** graph) {
  record(__func__);
  *graph = capture_of(stream);
  const std::lock_guard lock(streams_mutex);
  std::erase_if(captures, [&](const auto& capture) { return capture.second == *graph; });
  return kSuccess;
}

CANN_API Status aclmdlRIGetId(const Graph* graph, uint32_t* id) {
  *id = graph->id;
  return kSuccess;
}

CANN_API Status aclmdlRIExecuteAsync(const Graph* graph, const Stream* stream) {
  record(__func__);
  return guarded(__func__, kBadParameter, [&] {
    for (const Kernel& kernel : graph->kernels) launch(stream, kernel);
  });
}

CANN_API Status aclmdlRIDestroy(Graph* graph) {
  delete graph;
  return kSuccess;
}

}  // namespace stand_in
