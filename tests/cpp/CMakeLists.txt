include("${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake")

add_executable(flashcomm_tests
  contract_test.cpp kernels_test.cpp rows_test.cpp settings_test.cpp shm_test.cpp tuning_test.cpp)
target_link_libraries(flashcomm_tests PRIVATE flashcomm_core GTest::gtest_main)
add_test(NAME gtest COMMAND flashcomm_tests --gtest_brief=1)
