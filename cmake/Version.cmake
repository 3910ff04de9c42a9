# Defines FLASHCOMM_VERSION, from pyproject.toml, and FLASHCOMM_BUILD_NAME, which adds a digest of csrc/.

file(STRINGS "${PROJECT_SOURCE_DIR}/pyproject.toml" version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" FLASHCOMM_VERSION "${version_line}")

file(GLOB_RECURSE native_sources "${PROJECT_SOURCE_DIR}/csrc/*.cpp" "${PROJECT_SOURCE_DIR}/csrc/*.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${native_sources} pyproject.toml)
set(digest "")
foreach(source ${native_sources})
  file(READ "${source}" text)
  string(SHA1 digest "${digest}${text}")
endforeach()
string(SUBSTRING "${digest}" 0 8 digest)
set(FLASHCOMM_BUILD_NAME "${FLASHCOMM_VERSION}+${digest}")
