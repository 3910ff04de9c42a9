// HCCL's C functions. The layouts and numbers are those of hccl_types.h, which torch_npu's wheel carries.
#include <array>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <vector>

#include "calls.h"
#include "communicator.h"
#include "streams.h"
#include "toolkit.h"

namespace stand_in {
namespace {

constexpr size_t kRootInfoBytes = 4108;
constexpr size_t kNameBytes = 128;
constexpr uint32_t kUnset = 0xffffffff;
// HcclCommConfig's members up to the buffer's name are accepted.
constexpr uint32_t kConfigCapability = 12;

// How HcclCommConfig begins.
struct Config {
  std::array<char, 24> header;
  uint32_t buffer_megabytes;
  uint32_t deterministic;
  std::array<char, kNameBytes> name;
};

std::mutex registry_mutex;
// Never destroyed, because torch_npu destroys communicators while the process exits.
auto& registry = *new std::vector<std::shared_ptr<Communicator>>;

Tensor buffer(void* memory, uint64_t count, int hccl_type) {
  static const std::array<std::pair<int, Type>, 9> kTypes{{{0, Type::kInt8},
                                                           {1, Type::kInt16},
                                                           {2, Type::kInt32},
                                                           {3, Type::kHalf},
                                                           {4, Type::kFloat},
                                                           {5, Type::kInt64},
                                                           {7, Type::kUint8},
                                                           {10, Type::kDouble},
                                                           {11, Type::kBfloat16}}};
  for (const auto& [number, type] : kTypes) {
    if (number == hccl_type) return Tensor::contiguous(type, {static_cast<int64_t>(count)}, memory);
  }
  unimplemented("HcclDataType " + std::to_string(hccl_type));
}

Status create(const char* entry, uint32_t size, const void* root_info, uint32_t rank, const Config* config,
              Communicator** handle) {
  return guarded(entry, kHcclBadParameter, [&] {
    require_no_capture();
    MeetingPoint point{};
    std::memcpy(&point, root_info, sizeof(point));
    static int unnamed = 0;
    const std::string name =
        config && config->name[0] ? config->name.data() : "unnamed_group_" + std::to_string(unnamed++);
    const int64_t megabytes = config && config->buffer_megabytes != kUnset
                                  ? config->buffer_megabytes
                                  : std::stoll(setting("HCCL_BUFFSIZE", "200"));
    record(entry, Details().text("group", name));
    const auto communicator = std::make_shared<Communicator>(point, name, size, rank, megabytes);
    const std::lock_guard lock(registry_mutex);
    registry.push_back(communicator);
    *handle = communicator.get();
  });
}

// Launches `run`, with a description of the call for the ranks to compare.
Status collective(const char* entry, const Communicator* communicator, const Tensor& mine, const Stream* stream,
                  const std::function<void(const std::string&)>& run) {
  record(entry, Details().text("group", communicator->name).number("bytes", mine.bytes()));
  const std::string what =
      entry + (" of " + to_string(mine.shape)) + " in aclDataType " + std::to_string(static_cast<int>(mine.type));
  return guarded(entry, kHcclBadParameter, [&] { launch(stream, [=] { run(what); }); });
}

}  // namespace

std::shared_ptr<Communicator> find_communicator(const std::string& name) {
  const std::lock_guard lock(registry_mutex);
  // The newest first: after destroy_process_group, torch_npu gives out the same names again.
  for (auto found = registry.rbegin(); found != registry.rend(); ++found) {
    if ((*found)->name == name) return *found;
  }
  throw Refusal("no communicator is named \"" + name + "\"; the group must come from HcclGetCommName");
}

CANN_API uint32_t HcclGetCommConfigCapability() {
  return kConfigCapability;
}

// Allowed during capture, so that every rank goes on to be refused. Only the first rank calls it, while the rest wait.
CANN_API Status HcclGetRootInfo(void* root_info) {
  return guarded(__func__, kHcclBadParameter, [&] {
    const MeetingPoint point = MeetingPoint::create();
    std::memset(root_info, 0, kRootInfoBytes);
    std::memcpy(root_info, &point, sizeof(point));
  });
}

CANN_API Status HcclCommInitRootInfo(uint32_t size, const void* root_info, uint32_t rank, Communicator** handle) {
  return create(__func__, size, root_info, rank, nullptr, handle);
}

CANN_API Status HcclCommInitRootInfoConfig(uint32_t size, const void* root_info, uint32_t rank, const Config* config,
                                           Communicator** handle) {
  return create(__func__, size, root_info, rank, config, handle);
}

CANN_API Status HcclCommDestroy(const Communicator* handle) {
  const std::lock_guard lock(registry_mutex);
  std::erase_if(registry, [&](const auto& communicator) { return communicator.get() == handle; });
  return kSuccess;
}

CANN_API Status HcclGetCommName(const Communicator* communicator, char* name) {
  std::snprintf(name, kNameBytes, "%s", communicator->name.c_str());
  return kSuccess;
}

CANN_API Status HcclGetCommAsyncError(const Communicator*, Status* error) {
  *error = kSuccess;
  return kSuccess;
}

CANN_API Status HcclAllReduce(void* from, void* to, uint64_t count, int type, ReduceOp op, Communicator* communicator,
                              const Stream* stream) {
  const Tensor mine = buffer(from, count, type);
  return collective(__func__, communicator, mine, stream, [=](const std::string& what) {
    communicator->all_reduce(what, mine, op, buffer(to, count, type));
  });
}

CANN_API Status HcclReduceScatter(void* from, void* to, uint64_t count, int type, ReduceOp op,
                                  Communicator* communicator, const Stream* stream) {
  const Tensor mine = buffer(from, count * communicator->size, type);
  return collective(__func__, communicator, mine, stream, [=](const std::string& what) {
    communicator->reduce_scatter(what, mine, op, buffer(to, count, type));
  });
}

CANN_API Status HcclAllGather(void* from, void* to, uint64_t count, int type, Communicator* communicator,
                              const Stream* stream) {
  const Tensor mine = buffer(from, count, type);
  return collective(__func__, communicator, mine, stream, [=](const std::string& what) {
    communicator->all_gather(what, mine, buffer(to, count * communicator->size, type));
  });
}

CANN_API Status HcclAlltoAll(const void* from, uint64_t count, int type, const void* to, uint64_t to_count, int to_type,
                             Communicator* communicator, const Stream* stream) {
  if (count != to_count || type != to_type) return kHcclBadParameter;
  const Tensor mine = buffer(const_cast<void*>(from), count * communicator->size, type);
  return collective(__func__, communicator, mine, stream, [=](const std::string& what) {
    communicator->all_to_all(what, mine, buffer(const_cast<void*>(to), count * communicator->size, type));
  });
}

CANN_API Status HcclBroadcast(void* memory, uint64_t count, int type, uint32_t root, Communicator* communicator,
                              const Stream* stream) {
  const Tensor tensor = buffer(memory, count, type);
  return collective(__func__, communicator, tensor, stream,
                    [=](const std::string& what) { communicator->broadcast(what, tensor, root); });
}

// torch_npu looks these up by name, so the list of its imports lacks them.
#define UNIMPLEMENTED(name) \
  CANN_API void name() {    \
    unimplemented(#name);   \
  }

UNIMPLEMENTED(HcclAllGatherV)
UNIMPLEMENTED(HcclAlltoAllV)
UNIMPLEMENTED(HcclBatchSendRecv)
UNIMPLEMENTED(HcclRecv)
UNIMPLEMENTED(HcclReduce)
UNIMPLEMENTED(HcclReduceScatterV)
UNIMPLEMENTED(HcclScatter)
UNIMPLEMENTED(HcclSend)

}  // namespace stand_in
