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
execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/installed_torch.py"
  OUTPUT_VARIABLE torch_found COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT torch_found torch_root TORCH_RELEASE)
message(STATUS "Building against torch ${TORCH_RELEASE} in ${torch_root}")
include(cmake/Torch.cmake)
flashcomm_import_torch("${torch_root}")

# The ops and the C++ interface. It needs no Python.
add_library(flashcomm SHARED
  csrc/api/bindings.cpp
  csrc/api/communicator.cpp
  csrc/api/context.cpp
  csrc/api/ops.cpp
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
target_include_directories(flashcomm PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>")
target_precompile_headers(flashcomm PRIVATE <ATen/core/Tensor.h>)
target_compile_features(flashcomm PUBLIC cxx_std_20)
target_link_libraries(flashcomm PUBLIC flashcomm::torch PRIVATE flashcomm_core ${CMAKE_DL_LIBS})
# at::parallel_for is inline OpenMP. The runtime is left unlinked, so that its symbols resolve to torch's own copy:
# a second copy would ignore torch.set_num_threads.
target_compile_options(flashcomm PRIVATE -fopenmp)

pybind11_add_module(_C MODULE NO_EXTRAS csrc/module.cpp)
target_link_libraries(_C PRIVATE flashcomm)
# torch bundles a pybind11 with other internals than PyPI's; exceptions pass between us, so its headers must win.
target_include_directories(_C SYSTEM BEFORE PRIVATE $<TARGET_PROPERTY:flashcomm::torch,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(_C PRIVATE csrc)

include(cmake/Install.cmake)
