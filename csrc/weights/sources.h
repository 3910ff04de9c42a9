// Where the blocks of a packed weight come from: a GGUF file's bytes, or floating-point values.
#pragma once

#include "weights/packed.h"

namespace flashcomm::packed {

// How a GGUF type stores a row: in pieces of `bytes`, each of which holds `blocks` blocks.
struct GgufType {
  std::string_view name;
  int64_t bytes;
  int64_t blocks;
  Block (*read)(const uint8_t* piece, int64_t block);
};

// Throws std::invalid_argument if GGUF has no such encoding.
const GgufType& gguf_type(int32_t encoding);

// The codes of so many bits, the bfloat16 scale and the zero point that come closest to 32 values, of a few that are
// tried. With a value that is not finite, the scale is not either.
Block quantize_block(const float* values, int bits);

}  // namespace flashcomm::packed
