# What the wheel holds beside the Python: the module, and a CMake package for programs that have no Python.
include(CMakePackageConfigHelpers)
set(package_dir flashcomm/share/cmake/flashcomm)

# Python compares this with the running torch before it loads _C.
file(CONFIGURE OUTPUT _build.py CONTENT "TORCH_VERSION = \"${TORCH_RELEASE}\"\n")
install(FILES "${PROJECT_BINARY_DIR}/_build.py" DESTINATION flashcomm)

set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
set_target_properties(flashcomm PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
install(TARGETS _C DESTINATION flashcomm)
install(TARGETS flashcomm EXPORT flashcommTargets DESTINATION flashcomm/lib INCLUDES DESTINATION flashcomm/include)
install(DIRECTORY csrc/include DESTINATION flashcomm)

configure_file(cmake/flashcommConfig.cmake.in flashcommConfig.cmake @ONLY)
write_basic_package_version_file(flashcommConfigVersion.cmake VERSION ${FLASHCOMM_VERSION} COMPATIBILITY AnyNewerVersion)
install(EXPORT flashcommTargets NAMESPACE flashcomm:: DESTINATION ${package_dir})
install(FILES cmake/Torch.cmake "${PROJECT_BINARY_DIR}/flashcommConfig.cmake"
  "${PROJECT_BINARY_DIR}/flashcommConfigVersion.cmake" DESTINATION ${package_dir})
