add_executable(shardkit_cli
  convert.cpp
  diff.cpp
  inspect.cpp
  main.cpp
  output.cpp
  rank_processes.cpp
  run.cpp
  tensor_distance.cpp
  verify.cpp)
set_target_properties(shardkit_cli PROPERTIES
  OUTPUT_NAME shardkit
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_definitions(shardkit_cli PRIVATE SHARDKIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardkit_cli PRIVATE
  shardkit_store CLI11::CLI11 nlohmann_json::nlohmann_json utfcpp_headers)
shardkit_warnings(shardkit_cli)
