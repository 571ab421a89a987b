cmake_minimum_required(VERSION 3.22)
project(shardkit VERSION 0.1.0 LANGUAGES CXX)

option(SHARDKIT_TORCH "Build the layers that need LibTorch" ON)
option(SHARDKIT_CUDA "Let C++ programs use GPUs; needs the CUDA toolkit. Python does not need it" OFF)
set(SHARDKIT_PYTHON OFF CACHE STRING "Build the Python extension: OFF, ON, or IN_PLACE in python/")
option(SHARDKIT_S3 "Support s3:// URLs if AWS's client library is found" ON)
option(SHARDKIT_EXAMPLES "Build the examples, and define the benchmarks" OFF)
option(SHARDKIT_TESTS "Define the target `tests`, which builds the tests" OFF)
option(SHARDKIT_FUZZ "Define the target `fuzzers`; needs the flags of the fuzz preset" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "-O")
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND PROJECT_IS_TOP_LEVEL AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()
# No source uses C++20 modules, and scanning for them would preprocess every file twice.
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(SHARDKIT_TESTS)
  enable_testing()
  add_custom_target(tests)
endif()

include(cmake/layer.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(src/shardkit/base)
add_subdirectory(src/shardkit/layout)
add_subdirectory(src/shardkit/io)
add_subdirectory(src/shardkit/format)
add_subdirectory(src/shardkit/store)
add_subdirectory(src/shardkit/schedule)

add_subdirectory(src/shardkit/cli)
# Each of their many small files would spend most of its time on the same standard headers.
set_target_properties(shardkit_io shardkit_format shardkit_store shardkit_cli PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_executable(bench_planning EXCLUDE_FROM_ALL benchmarks/planning.cpp)
target_link_libraries(bench_planning PRIVATE shardkit_store)
shardkit_warnings(bench_planning)

if(SHARDKIT_TORCH)
  include(cmake/torch_layers.cmake)
  if(SHARDKIT_EXAMPLES)
    add_subdirectory(examples)
    add_subdirectory(benchmarks)
  endif()
endif()

if(SHARDKIT_TESTS)
  add_subdirectory(tests/core)
  add_subdirectory(tests/fuzz)
endif()

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()
