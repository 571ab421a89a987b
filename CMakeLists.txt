cmake_minimum_required(VERSION 3.22)
project(shardkit VERSION 0.1.0 LANGUAGES CXX)

option(SHARDKIT_TORCH "Build the layers that need LibTorch" ON)
option(SHARDKIT_TESTS "Build the tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/layer.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(src/shardkit/base)

if(SHARDKIT_TORCH)
  include(cmake/torch_layers.cmake)
endif()

if(SHARDKIT_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
endif()
