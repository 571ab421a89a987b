# Applies the project's warnings to one of its own targets.
function(shardkit_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    # GCC 12 gives these two, wrongly and by the page, for std::variant and std::string.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-restrict>)
endfunction()

# shardkit_layer(NAME SOURCES file... [USES target...] [PRIVATE_USES target...])
# Defines shardkit_NAME from one folder of src/shardkit.
function(shardkit_layer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PRIVATE_USES" ${ARGN})
  add_library(shardkit_${name} STATIC ${ARG_SOURCES})
  target_include_directories(shardkit_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_compile_features(shardkit_${name} PUBLIC cxx_std_20)
  target_link_libraries(shardkit_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE_USES})
  shardkit_warnings(shardkit_${name})
endfunction()

# Leaves a test program out of the default build, and builds it with the target `tests`.
function(shardkit_test_program target)
  set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(tests ${target})
endfunction()
