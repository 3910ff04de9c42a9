// What the library asks of the program that hosts it. The Python module installs its own answers at import.
#pragma once

#include <string>

namespace flashcomm {

struct Host {
  // Tells the user of a fallback. The default writes to stderr.
  void (*warn)(const std::string& message);
  // Called now and then during a long wait; throws to end it. The default does nothing.
  void (*check_interrupt)();
};

Host& host();

bool on_main_thread();

}  // namespace flashcomm
