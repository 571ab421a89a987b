shardkit_layer(base
  SOURCES
    channel.cpp
    checksum.cpp
    dtype.cpp
    fail.cpp
    interrupt.cpp
    progress_bar.cpp
  USES Threads::Threads)

# xxHash picks its vector unit when it is compiled, so compile it for each and choose at run time.
function(shardkit_checksum_kernel name)
  set(target shardkit_checksum_${name})
  add_library(${target} OBJECT checksum_kernel.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE xxhash_headers)
  target_compile_definitions(${target} PRIVATE SHARDKIT_CHECKSUM_KERNEL=checksum_${name})
  target_compile_options(${target} PRIVATE -O3 ${ARGN})
  target_sources(shardkit_base PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

shardkit_checksum_kernel(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  shardkit_checksum_kernel(avx2 -mavx2)
  shardkit_checksum_kernel(avx512 -mavx512f)
  target_compile_definitions(shardkit_base PRIVATE SHARDKIT_X86_KERNELS)
endif()
