// All of flashcomm's C++ interface.
#pragma once

#include "flashcomm/communicator.h"
#include "flashcomm/context.h"
#include "flashcomm/ops.h"
