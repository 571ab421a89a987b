add_executable(shardkit_cli
  main.cpp
  rank_processes.cpp
  run.cpp)
set_target_properties(shardkit_cli PROPERTIES
  OUTPUT_NAME shardkit
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_definitions(shardkit_cli PRIVATE SHARDKIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardkit_cli PRIVATE shardkit_base CLI11::CLI11)
shardkit_warnings(shardkit_cli)
