cmake_minimum_required(VERSION 3.25...4.1)
project(flashcomm LANGUAGES CXX)

option(FLASHCOMM_TESTS "Build the gtest suite" OFF)
option(FLASHCOMM_CORE_ONLY "Build only what needs neither torch nor Python, as a cross build must" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)

find_package(Threads REQUIRED)
include(cmake/Kernels.cmake)
include(cmake/Version.cmake)

# Everything that needs no torch: it compiles in seconds, and gtest covers it directly.
add_library(flashcomm_core STATIC
  csrc/backends/ascend/contract.cpp
  csrc/backends/shm/channel.cpp
  csrc/backends/shm/collectives.cpp
  csrc/backends/shm/inbox.cpp
  csrc/backends/shm/segment.cpp
  csrc/common/call.cpp
  csrc/common/host.cpp
  csrc/common/settings.cpp
  csrc/common/tuning.cpp
  csrc/common/version.cpp
  csrc/common/words.cpp
  csrc/group/thread_turns.cpp
  csrc/kernels/kernels.cpp)
set_source_files_properties(csrc/common/version.cpp PROPERTIES
  COMPILE_DEFINITIONS FLASHCOMM_BUILD_NAME="${FLASHCOMM_BUILD_NAME}")
target_include_directories(flashcomm_core PUBLIC csrc)
target_link_libraries(flashcomm_core PUBLIC Threads::Threads)
flashcomm_add_kernels(flashcomm_core)

if(FLASHCOMM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(FLASHCOMM_CORE_ONLY)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(cmake/Torch.cmake)

# An OBJECT library, because a STATIC one would drop the op registrations.
add_library(flashcomm_ops OBJECT
  csrc/backends/ascend/ascend_backend.cpp
  csrc/backends/ascend/int8.cpp
  csrc/backends/ascend/torch_npu.cpp
  csrc/backends/backend.cpp
  csrc/backends/block_cache.cpp
  csrc/backends/c10d/c10d_backend.cpp
  csrc/backends/c10d/call_check.cpp
  csrc/backends/c10d/transport.cpp
  csrc/backends/cpu.cpp
  csrc/backends/experts.cpp
  csrc/backends/local_mm.cpp
  csrc/backends/shm/shm_backend.cpp
  csrc/group/group.cpp
  csrc/group/registry.cpp
  csrc/group/rendezvous.cpp
  csrc/group/setup.cpp
  csrc/group/shm_setup.cpp
  csrc/ops/checks.cpp
  csrc/ops/library.cpp
  csrc/ops/local_ops.cpp
  csrc/ops/ops.cpp
  csrc/ops/pointwise_ops.cpp)
target_link_libraries(flashcomm_ops PUBLIC flashcomm_core flashcomm_torch ${CMAKE_DL_LIBS})

pybind11_add_module(_C MODULE NO_EXTRAS csrc/module.cpp)
target_link_libraries(_C PRIVATE flashcomm_ops)
# torch bundles a pybind11 with other internals than PyPI's; exceptions pass between us, so its headers must win.
target_include_directories(_C SYSTEM BEFORE PRIVATE "${torch_include}")

# Python compares this with the running torch before it loads _C.
file(CONFIGURE OUTPUT _build.py CONTENT "TORCH_VERSION = \"${TORCH_RELEASE}\"\n")
install(TARGETS _C DESTINATION flashcomm)
install(FILES "${CMAKE_BINARY_DIR}/_build.py" DESTINATION flashcomm)
