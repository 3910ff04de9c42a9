# flashcomm_import_torch(ROOT) defines the target flashcomm::torch from the folder of an installed torch package.
# find_package(Torch) is not used because it demands a CUDA toolkit whenever torch is a CUDA build.
function(flashcomm_import_torch root)
  # conda keeps torch's headers and libraries in the environment's prefix.
  set(where PATHS "${root}" "${root}/../../../.." NO_DEFAULT_PATH NO_CACHE REQUIRED)
  find_path(flashcomm_torch_include ATen/ATen.h PATH_SUFFIXES include ${where})
  find_library(flashcomm_torch_cpu torch_cpu PATH_SUFFIXES lib ${where})
  find_library(flashcomm_c10 c10 PATH_SUFFIXES lib ${where})

  add_library(flashcomm::torch INTERFACE IMPORTED)
  target_include_directories(flashcomm::torch INTERFACE
    "${flashcomm_torch_include}" "${flashcomm_torch_include}/torch/csrc/api/include")
  target_link_libraries(flashcomm::torch INTERFACE "${flashcomm_torch_cpu}" "${flashcomm_c10}")
endfunction()
