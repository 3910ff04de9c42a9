// Every function that torch_npu imports, as a weak symbol that aborts. A definition in any other file replaces it.
// Returning an error instead would send torch_npu down its legacy paths, some of which hang.
#include "toolkit.h"

#define IMPORTED(name)                         \
  CANN_API __attribute__((weak)) void name() { \
    stand_in::unimplemented(#name);            \
  }

#include "imports.inc"
