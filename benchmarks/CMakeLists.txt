# The programs that run.py builds and starts. They train the example's model.
foreach(name step memory)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  set_target_properties(bench_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR}/examples)
  target_link_libraries(bench_${name} PRIVATE shardkit nlohmann_json::nlohmann_json)
  shardkit_warnings(bench_${name})
  shardkit_uses_torch(bench_${name})
endforeach()
