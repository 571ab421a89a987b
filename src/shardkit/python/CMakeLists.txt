Python_add_library(shardkit_python MODULE WITH_SOABI
  bind_checkpoint.cpp
  bind_fsdp.cpp
  bind_mesh.cpp
  bind_optim.cpp
  bind_state.cpp
  module.cpp
  module_binding.cpp
  operators.cpp
  values.cpp)
target_link_libraries(shardkit_python PRIVATE shardkit ${torch_python_LIBRARY})
target_compile_definitions(shardkit_python PRIVATE SHARDKIT_VERSION="${PROJECT_VERSION}")
shardkit_warnings(shardkit_python)
shardkit_uses_torch(shardkit_python)
# pybind11's types are hidden, and ours hold them.
target_compile_options(shardkit_python PRIVATE -Wno-attributes)
set_target_properties(shardkit_python PROPERTIES OUTPUT_NAME _C)

# The package reads this before it loads the extension.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/_built_for.txt CONTENT "${SHARDKIT_TORCH_VERSION}\n")
if(SHARDKIT_PYTHON STREQUAL "IN_PLACE")
  set(package ${PROJECT_SOURCE_DIR}/python/shardkit)
  set_target_properties(shardkit_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  add_custom_command(TARGET shardkit_python POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy ${PROJECT_BINARY_DIR}/_built_for.txt ${package})
endif()
