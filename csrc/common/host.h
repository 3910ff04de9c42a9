// What the library asks of the program that hosts it. The Python package passes its own hooks down at import.
#pragma once

#include <functional>
#include <string>

#include "common/handshake.h"

namespace flashcomm {

struct Host {
  // Tells the user of a fallback. The default writes to stderr.
  std::function<void(const std::string& message)> warn;
  // Called now and then during a long wait of the main thread; throws to end it. The default does nothing.
  std::function<void()> run_signal_handlers;
  // The model of a device such as "cuda:0", which has no vendor's back end to ask. The default is the text it is given.
  std::function<std::string(const std::string& device)> device_name;
  // Whether a graph may be being captured on such a device. The default cannot tell, and so says yes.
  std::function<bool(const std::string& device)> may_be_capturing;
  // The host's own settings that all ranks must share. The default has none.
  std::function<Settings()> settings;
  // The folder of the Python package libucx. By default it is looked for beside flashcomm's.
  std::string ucx_package = {};
};

Host& host();

bool on_main_thread();

// Changes in the child of a fork, and only there. It counts from its first call.
int count_forks();

// Lets Ctrl-C end a wait.
inline void check_interrupt() {
  if (on_main_thread()) host().run_signal_handlers();
}

}  // namespace flashcomm
