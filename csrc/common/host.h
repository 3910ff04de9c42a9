// What the library asks of the program that hosts it. The Python module installs its own answers at import.
#pragma once

#include <string>

#include "common/settings.h"
#include "common/tuning.h"

namespace flashcomm {

struct Host {
  // Tells the user of a fallback. The default writes to stderr.
  void (*warn)(const std::string& message);
  // Called now and then during a long wait of the main thread; throws to end it. The default does nothing.
  void (*run_signal_handlers)();
  // The profile for a group, asked of its rank 0 at set-up. The default has none.
  Tuning (*load_tuning)(const std::string& backend, int group_size, const std::string& device);
  // The host's own settings that all ranks must share. The default has none.
  Settings (*settings)();
};

Host& host();

bool on_main_thread();

// Lets Ctrl-C end a wait.
inline void check_interrupt() {
  if (on_main_thread()) host().run_signal_handlers();
}

}  // namespace flashcomm
