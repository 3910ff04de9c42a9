# Defines the target flashcomm_torch and TORCH_RELEASE, from the torch installed for Python_EXECUTABLE.
# find_package(Torch) is not used because it demands a CUDA toolkit whenever torch is a CUDA build.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/installed_torch.py"
  OUTPUT_VARIABLE torch_found COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_found 0 torch_root)
list(GET torch_found 1 TORCH_RELEASE)
message(STATUS "Building against torch ${TORCH_RELEASE} in ${torch_root}")

# conda keeps torch's headers and libraries in the environment's prefix.
set(torch_prefixes "${torch_root}" "${torch_root}/../../../..")
find_path(torch_include ATen/ATen.h PATHS ${torch_prefixes} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(flashcomm_torch INTERFACE)
target_include_directories(flashcomm_torch SYSTEM INTERFACE "${torch_include}" "${torch_include}/torch/csrc/api/include")
foreach(name torch_cpu c10)
  find_library(lib_${name} ${name} PATHS ${torch_prefixes} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(flashcomm_torch INTERFACE "${lib_${name}}")
endforeach()

# at::parallel_for is inline OpenMP. The runtime is left unlinked, so that its symbols resolve to torch's own copy:
# a second copy would ignore torch.set_num_threads.
target_compile_options(flashcomm_torch INTERFACE -fopenmp)
