#include "common/host.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <iostream>

namespace flashcomm {

Host& host() {
  // Never destroyed: a rank's other threads may still be waiting at exit.
  static Host& instance = *new Host{
      .warn = [](const std::string& message) { std::cerr << "flashcomm: " + message + "\n"; },
      .run_signal_handlers = [] {},
      .device_name = [](const std::string& device) { return device; },
      .may_be_capturing = [](const std::string& /*device*/) { return true; },
      .settings = [] { return Settings{}; },
  };
  return instance;
}

int count_forks() {
  static int forks = 0;
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

bool on_main_thread() {
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  return is_main;
}

}  // namespace flashcomm
