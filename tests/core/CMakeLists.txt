# Tests of the torch-free layers: every *_test.cpp here, in one binary.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(core_tests ${sources})
target_link_libraries(core_tests PRIVATE shardkit_store shardkit_schedule GTest::gmock_main)
target_compile_definitions(core_tests PRIVATE SHARDKIT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
shardkit_warnings(core_tests)
add_test(NAME core COMMAND core_tests)
shardkit_test_program(core_tests)
# Compiling these takes far longer than running them.
set_target_properties(core_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(core_tests PRIVATE -O0)
