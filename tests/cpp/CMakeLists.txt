include("${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake")

add_executable(flashcomm_tests
  contract_test.cpp kernels_test.cpp mixers_test.cpp packed_test.cpp profile_test.cpp rows_test.cpp settings_test.cpp
  shm_test.cpp tuning_test.cpp wire_test.cpp)
target_link_libraries(flashcomm_tests PRIVATE flashcomm_core GTest::gtest_main)
target_compile_definitions(flashcomm_tests PRIVATE TEST_DATA="${PROJECT_SOURCE_DIR}/tests/support/data")
add_test(NAME gtest COMMAND flashcomm_tests --gtest_brief=1)

# These are built against the installed package. Here they only get compile commands, for clang-tidy.
if(NOT FLASHCOMM_CORE_ONLY)
  add_library(for_clang_tidy OBJECT EXCLUDE_FROM_ALL probe/probe.cpp "${PROJECT_SOURCE_DIR}/examples/cpp/fc1_block.cpp")
  target_link_libraries(for_clang_tidy PRIVATE flashcomm)
endif()
