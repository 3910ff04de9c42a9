# Provides GTest::gtest_main: the installed one, else one built from the source in FETCHCONTENT_SOURCE_DIR_GOOGLETEST,
# else the upstream release.

find_package(GTest QUIET)
if(GTest_FOUND)
  return()
endif()

include(FetchContent)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 SYSTEM)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
FetchContent_MakeAvailable(googletest)
target_compile_options(gtest PRIVATE -w -O0)
