Python_add_library(shardkit_python MODULE WITH_SOABI
  bind_checkpoint.cpp
  bind_fsdp.cpp
  bind_mesh.cpp
  bind_optim.cpp
  module.cpp
  operators.cpp
  python_face.cpp
  values.cpp)
target_link_libraries(shardkit_python PRIVATE shardkit ${torch_python_LIBRARY})
target_compile_definitions(shardkit_python PRIVATE SHARDKIT_TORCH_VERSION="${SHARDKIT_TORCH_VERSION}")
shardkit_warnings(shardkit_python)
shardkit_uses_torch(shardkit_python)
# pybind11's types are hidden, and ours hold them.
target_compile_options(shardkit_python PRIVATE -Wno-attributes)
set_target_properties(shardkit_python PROPERTIES
  OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/shardkit)
