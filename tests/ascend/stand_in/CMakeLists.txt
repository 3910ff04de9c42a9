# A stand-in for CANN, for tests only. tests/ascend/python builds it.
cmake_minimum_required(VERSION 3.20)
project(cann_stand_in CXX)

set(TORCH_NPU_DIR "" CACHE PATH "The installed torch_npu package")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_custom_command(
  OUTPUT imports.inc
  COMMAND bash ${PROJECT_SOURCE_DIR}/list_imports.sh ${TORCH_NPU_DIR} imports.inc
  DEPENDS list_imports.sh)

add_library(cann_stand_in SHARED
  attention.cpp calls.cpp communicator.cpp decoding.cpp elementwise.cpp experts.cpp foreach.cpp fused.cpp
  fused_rules.cpp halves.cpp hccl.cpp indexing.cpp legacy.cpp matmul.cpp norms.cpp paged_attention.cpp quantized.cpp
  recurrent.cpp reductions.cpp runtime.cpp streams.cpp tensor.cpp toolkit.cpp unimplemented.cpp imports.inc)
target_include_directories(cann_stand_in PRIVATE ${PROJECT_BINARY_DIR})
target_compile_options(cann_stand_in PRIVATE -Wall -Wextra -fvisibility=hidden)
# Only the loops over many elements repay the time that optimising takes.
set_source_files_properties(communicator.cpp tensor.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(matmul.cpp PROPERTIES COMPILE_OPTIONS -O3)

# One object answers to the name of every library that torch_npu loads.
foreach(name acl_op_compiler acl_tdt_channel ascendcl ge_runner graph hccl opapi)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  file(CREATE_LINK libcann_stand_in.so ${PROJECT_BINARY_DIR}/lib/lib${name}.so SYMBOLIC)
endforeach()
