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

# Parsing headers is most of the build, so sources are compiled in batches, in which their private names must differ.
# A build for clang-tidy, which turns precompiled headers off, needs a command for each file instead.
if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
  set(unity OFF)
else()
  set(unity ON)
endif()

find_package(Threads REQUIRED)
include(cmake/Json.cmake)
include(cmake/Kernels.cmake)
include(cmake/Version.cmake)

# Everything that needs no torch: it compiles in seconds, and gtest covers it directly.
add_library(flashcomm_core STATIC
  csrc/comm/backends/ascend/contract.cpp
  csrc/comm/backends/shm/channel.cpp
  csrc/comm/backends/shm/collectives.cpp
  csrc/comm/backends/shm/fd_socket.cpp
  csrc/comm/backends/shm/segment.cpp
  csrc/comm/backends/ucx/library.cpp
  csrc/comm/backends/ucx/mesh.cpp
  csrc/common/call.cpp
  csrc/common/fc1_rule.cpp
  csrc/common/handshake.cpp
  csrc/common/host.cpp
  csrc/common/settings.cpp
  csrc/common/tuning.cpp
  csrc/common/version.cpp
  csrc/kernels/kernels.cpp
  csrc/weights/packed.cpp
  csrc/weights/sources.cpp
  csrc/comm/profile/profile.cpp)
set_source_files_properties(csrc/common/version.cpp PROPERTIES
  COMPILE_DEFINITIONS FLASHCOMM_BUILD_NAME="${FLASHCOMM_BUILD_NAME}")
# The JSON library is slow to optimise, and reads one small file at set-up.
set_source_files_properties(csrc/comm/profile/profile.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
target_include_directories(flashcomm_core PUBLIC csrc)
target_link_libraries(flashcomm_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE nlohmann_json::nlohmann_json)
set_target_properties(flashcomm_core PROPERTIES UNITY_BUILD ${unity} UNITY_BUILD_BATCH_SIZE 0)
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

# The ops and the C++ interface. It needs no Python. One batch holds the files that include torch's dispatcher or c10d.
set(tensor_sources
  csrc/api/bindings.cpp
  csrc/api/context.cpp
  csrc/api/ops.cpp
  csrc/comm/backends/ascend/ascend_backend.cpp
  csrc/comm/backends/ascend/int8.cpp
  csrc/comm/backends/ascend/layer_kernels.cpp
  csrc/comm/backends/ascend/registration.cpp
  csrc/comm/backends/ascend/weight_quant.cpp
  csrc/comm/backends/backend.cpp
  csrc/comm/backends/chunked/chunked_backend.cpp
  csrc/comm/backends/c10d/c10d_backend.cpp
  csrc/comm/backends/c10d/lockstep.cpp
  csrc/comm/backends/shm/shm_backend.cpp
  csrc/comm/backends/ucx/ucx_transport.cpp
  csrc/compute/block_cache.cpp
  csrc/compute/cpu.cpp
  csrc/compute/cpu_matmul.cpp
  csrc/compute/digest.cpp
  csrc/compute/experts.cpp
  csrc/compute/grouped_mm.cpp
  csrc/compute/halves.cpp
  csrc/compute/local_mm.cpp
  csrc/compute/norm.cpp
  csrc/compute/packed_matmul.cpp
  csrc/comm/group/group.cpp
  csrc/comm/group/rendezvous.cpp
  csrc/comm/group/setup.cpp
  csrc/comm/group/shm_setup.cpp
  csrc/comm/group/ucx_setup.cpp
  csrc/ops/checks.cpp
  csrc/ops/ops.cpp
  csrc/comm/transport/fault_board.cpp
  csrc/comm/transport/headed_transport.cpp
  csrc/comm/transport/transport.cpp
  csrc/comm/wire/codec.cpp
  csrc/comm/wire/device_codec.cpp)
set(dispatcher_sources
  csrc/api/communicator.cpp
  csrc/comm/backends/ascend/torch_npu.cpp
  csrc/comm/group/registry.cpp
  csrc/ops/comparison_ops.cpp
  csrc/ops/kernel_ops.cpp
  csrc/ops/library.cpp
  csrc/ops/local_ops.cpp
  csrc/ops/packing_ops.cpp
  csrc/ops/residual_ops.cpp
  csrc/comm/transport/c10d_transport.cpp)
set(decoder_sources
  csrc/decoder/attention.cpp
  csrc/decoder/decoder.cpp
  csrc/decoder/delta.cpp
  csrc/decoder/device_attention.cpp
  csrc/decoder/kv_cache.cpp
  csrc/decoder/masks.cpp
  csrc/decoder/mixture.cpp
  csrc/decoder/ranks.cpp)
add_library(flashcomm SHARED ${dispatcher_sources} ${tensor_sources} ${decoder_sources})
set_source_files_properties(${decoder_sources} PROPERTIES UNITY_GROUP decoder)
set_source_files_properties(${tensor_sources} PROPERTIES UNITY_GROUP tensor)
set_source_files_properties(${dispatcher_sources} PROPERTIES UNITY_GROUP dispatcher)
set_target_properties(flashcomm PROPERTIES UNITY_BUILD ${unity} UNITY_BUILD_MODE GROUP)
target_include_directories(flashcomm PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>")
target_precompile_headers(flashcomm PRIVATE <ATen/core/Tensor.h>)
target_compile_features(flashcomm PUBLIC cxx_std_20)
target_link_libraries(flashcomm PUBLIC flashcomm::torch PRIVATE flashcomm_core ${CMAKE_DL_LIBS})
# at::parallel_for is inline OpenMP. The runtime is left unlinked, so that its symbols resolve to torch's own copy:
# a second copy would ignore torch.set_num_threads.
target_compile_options(flashcomm PRIVATE -fopenmp)

pybind11_add_module(_C MODULE NO_EXTRAS csrc/module.cpp csrc/python/decoder.cpp)
find_library(torch_python torch_python PATHS "${torch_root}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_link_libraries(_C PRIVATE flashcomm "${torch_python}")
# torch bundles a pybind11 with other internals than PyPI's; exceptions pass between us, so its headers must win.
target_include_directories(_C SYSTEM BEFORE PRIVATE $<TARGET_PROPERTY:flashcomm::torch,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(_C PRIVATE csrc)
set_source_files_properties(csrc/module.cpp PROPERTIES COMPILE_OPTIONS -O0)  # nothing in it is on a hot path

include(cmake/Install.cmake)
