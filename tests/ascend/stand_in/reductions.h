#pragma once

#include <span>

namespace stand_in {

void softmax(std::span<double> line);

}  // namespace stand_in
