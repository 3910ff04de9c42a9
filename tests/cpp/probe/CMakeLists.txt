cmake_minimum_required(VERSION 3.25)
project(probe LANGUAGES CXX)

find_package(flashcomm REQUIRED)
add_library(probe MODULE probe.cpp)
target_link_libraries(probe PRIVATE flashcomm::flashcomm)
