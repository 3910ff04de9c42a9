#include "comm/backends/ucx/library.h"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <vector>

#include "common/host.h"
#include "common/settings.h"

namespace flashcomm::ucx {
namespace {

namespace fs = std::filesystem;

// UCX takes its settings from the environment, some of them as it loads. These hold meanwhile, unless the user has set
// them.
class ScopedDefaults {
 public:
  explicit ScopedDefaults(const Settings& defaults) {
    for (const auto& [name, value] : defaults) {
      if (std::getenv(name.c_str()) == nullptr && setenv(name.c_str(), value.c_str(), 0) == 0) names_.push_back(name);
    }
  }
  ScopedDefaults(const ScopedDefaults&) = delete;
  ScopedDefaults& operator=(const ScopedDefaults&) = delete;
  ~ScopedDefaults() {
    for (const std::string& name : names_) unsetenv(name.c_str());
  }

 private:
  std::vector<std::string> names_;
};

// Those whose link is up, such as "mlx5_0:1,mlx5_1:1". Or those that the user has chosen; none if that allows TCP.
std::string rdma_ports() {
  const std::string transports = env_text("UCX_TLS", "^tcp"), devices = env_text("UCX_NET_DEVICES", "");
  if (transports == "all" || transports.starts_with('^') != (transports.find("tcp") != std::string::npos)) return {};
  if (!devices.empty()) {  // only an RDMA device has a port number
    return std::ranges::count(devices, ':') > std::ranges::count(devices, ',') ? devices : "";
  }
  constexpr int kActive = 4;  // the file reads "4: ACTIVE"
  std::string ports;
  std::error_code none;
  for (const fs::path& device : fs::directory_iterator("/sys/class/infiniband", none)) {
    for (const fs::path& port : fs::directory_iterator(device / "ports", none)) {
      int state = 0;
      std::ifstream(port / "state") >> state;
      if (state != kActive) continue;
      ports += (ports.empty() ? "" : ",") + device.filename().string() + ":" + port.filename().string();
    }
  }
  return ports;
}

// It uses either TCP or RDMA, since what is right for one is not for the other.
Settings defaults_for(const std::string& devices, bool is_extra, bool uses_rdma) {
  Settings defaults = {
      {"UCX_NET_DEVICES", devices},
      {"UCX_TLS", is_extra ? "tcp" : "^sm"},
      {"UCX_TCP_BRIDGE_ENABLE", "y"},
      {"UCX_TCP_CONN_NB", "y"},  // so that a firewall cannot hold set-up
      {"UCX_TCP_TX_SEG_SIZE", "64K"},
      {"UCX_WARN_UNUSED_ENV_VARS", "n"},
      // The program's signals and standard output stay its own.
      {"UCX_HANDLE_ERRORS", "none"},
      {"UCX_DEBUG_SIGNO", "0"},
      {"UCX_LOG_FILE", "stderr"},
      {"UCX_VFS_ENABLE", "n"},
  };
  if (uses_rdma) {
    // No connection closes when a peer dies, so only UCX's probes find it. By default they are 20 s apart.
    defaults.emplace_back("UCX_KEEPALIVE_INTERVAL", "500ms");
  } else {
    // A send that UCX copies counts as done while its end may still wait in UCX for room in the socket. Nothing would
    // move that end once the call has returned, and the peer would wait for it.
    defaults.emplace_back("UCX_ZCOPY_THRESH", "1");
  }
  // TCP needs neither CUDA nor hooks in malloc.
  if (is_extra) defaults.insert(defaults.end(), {{"UCX_MODULES", "^cuda,cma"}, {"UCX_MEM_EVENTS", "n"}});
  return defaults;
}

// Where Python found the extra, or else beside this package.
std::string extra_library() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&extra_library), &self);
  const fs::path folder = host().ucx_package.empty() ? fs::path(self.dli_fname).parent_path() / "../../libucx"
                                                     : fs::path(host().ucx_package);
  const fs::path library = folder / "lib/libucp.so.0";
  if (!fs::exists(library)) throw Unavailable("has no UCX");
  return library;
}

Api load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Unavailable(std::string("cannot load UCX: ") + dlerror());
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) throw Unavailable("has a UCX without " + std::string(name) + " in " + path);
  };
  Api api{};
#define FIND(name) find(api.name, "ucp_" #name)
  FIND(get_version), FIND(init_version), FIND(cleanup), FIND(worker_create), FIND(worker_destroy);
  FIND(worker_get_address), FIND(worker_release_address), FIND(worker_set_am_recv_handler), FIND(worker_progress);
  FIND(worker_get_efd), FIND(worker_arm), FIND(ep_create), FIND(am_send_nbx), FIND(request_free);
#undef FIND
  find(api.status_string, "ucs_status_string");
  unsigned major = 0, minor = 0, release = 0;
  api.get_version(&major, &minor, &release);
  if (major != kApiMajor || minor < kApiMinor) {
    throw Unavailable("has UCX " + std::to_string(major) + "." + std::to_string(minor) + ", but needs 1.12 or later");
  }
  return api;
}

std::string numeric_address(const sockaddr* address) {
  char text[NI_MAXHOST] = {};
  if (address == nullptr) return {};
  const socklen_t bytes = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, bytes, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return text;
}

}  // namespace

std::string group_interface() {
  if (const std::string names = env_text("GLOO_SOCKET_IFNAME", ""); !names.empty())
    return names.substr(0, names.find(','));
  char name[HOST_NAME_MAX + 1] = {};
  addrinfo* resolved = nullptr;
  ifaddrs* interfaces = nullptr;
  if (gethostname(name, sizeof name - 1) != 0 || getaddrinfo(name, nullptr, nullptr, &resolved) != 0) return "lo";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> free_resolved(resolved, freeaddrinfo);
  if (getifaddrs(&interfaces) != 0) return "lo";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> free_interfaces(interfaces, freeifaddrs);
  for (const addrinfo* each = resolved; each != nullptr; each = each->ai_next) {
    const std::string address = numeric_address(each->ai_addr);
    if (address.starts_with("127.")) break;
    for (const ifaddrs* interface = interfaces; interface != nullptr; interface = interface->ifa_next) {
      if (numeric_address(interface->ifa_addr) == address) return interface->ifa_name;
    }
  }
  return "lo";
}

void Opened::check(Status status, const std::string& action) const {
  if (status != Status::kOk) throw Unavailable("cannot " + action + ": " + api.status_string(status));
}

Opened open_worker() {
  const std::string named(trim(env_text("FLASHCOMM_UCX", "auto"))), word = normalize(named);
  const std::string path = word == "auto" ? extra_library() : word == "system" ? "libucp.so.0" : named;

  static std::mutex mutex;
  static auto& loaded = *new std::map<std::string, Api>();
  const std::scoped_lock lock(mutex);
  const std::string ports = word == "auto" ? "" : rdma_ports(), interface = ports.empty() ? group_interface() : ports;
  const ScopedDefaults defaults(defaults_for(interface, word == "auto", !ports.empty()));
  const Api& api = loaded.contains(path) ? loaded[path] : loaded.emplace(path, load(path)).first->second;
  Opened opened{api, {nullptr, api.cleanup}, {nullptr, api.worker_destroy}, !ports.empty()};
  const ContextParams context_params;
  Context* context = nullptr;
  opened.check(api.init_version(kApiMajor, kApiMinor, &context_params, nullptr, &context), "start UCX on " + interface);
  opened.context.reset(context);
  const WorkerParams worker_params;
  Worker* worker = nullptr;
  opened.check(api.worker_create(context, &worker_params, &worker), "listen with UCX on " + interface);
  opened.worker.reset(worker);
  return opened;
}

}  // namespace flashcomm::ucx
