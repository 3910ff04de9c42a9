#include "common/version.h"

namespace flashcomm {

const char* build_name() {
  return FLASHCOMM_BUILD_NAME;
}

}  // namespace flashcomm
