#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm {

// A checksum of a tensor's shape, type and values, whatever its strides. Off the CPU it waits for the device.
uint64_t digest_of(const at::Tensor& tensor, uint64_t seed = 0);

}  // namespace flashcomm
