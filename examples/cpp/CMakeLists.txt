# From the repository root:
#   prefix=$(python -c "import flashcomm; print(flashcomm.cmake_prefix_path)")
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH="$prefix"
#   cmake --build build/example && ctest --test-dir build/example --verbose
cmake_minimum_required(VERSION 3.25)
project(fc1_block LANGUAGES CXX)

find_package(flashcomm REQUIRED)

add_executable(fc1_block fc1_block.cpp)
target_link_libraries(fc1_block PRIVATE flashcomm::flashcomm)

enable_testing()
add_test(NAME fc1_block COMMAND fc1_block)
