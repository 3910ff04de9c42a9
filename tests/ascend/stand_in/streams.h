// Streams run their work at once, on the calling thread, unless a graph is capturing them.
#pragma once

#include <functional>

namespace stand_in {

struct Stream;
using Kernel = std::function<void()>;

void launch(const Stream* stream, const Kernel& kernel);

// Refuses the current call if any stream of this process is being captured.
void require_no_capture();

}  // namespace stand_in
