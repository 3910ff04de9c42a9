#pragma once

namespace flashcomm {

// The version and a digest of the native sources, such as "0.1.0+3fa9c2d1". Ranks work together only if it is equal.
const char* build_name();

}  // namespace flashcomm
