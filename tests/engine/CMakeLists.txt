# Tests of the C++ front: every *.cpp here, in one program that each rank runs.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(engine_tests ${sources} ../package/interface.cpp)
target_link_libraries(engine_tests PRIVATE shardkit GTest::gmock)
target_compile_definitions(engine_tests PRIVATE SHARDKIT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
shardkit_warnings(engine_tests)
shardkit_uses_torch(engine_tests)
shardkit_test_program(engine_tests)
if(torch_optimisation)
  target_compile_options(engine_tests PRIVATE -Og)
endif()

foreach(transport shm c10d)
  foreach(ranks 1 2 3 4)
    add_test(NAME engine_${transport}_${ranks} COMMAND shardkit_cli run -n ${ranks} $<TARGET_FILE:engine_tests>)
    set_tests_properties(engine_${transport}_${ranks} PROPERTIES
      ENVIRONMENT "SHARDKIT_TRANSPORT=${transport};SHARDKIT_TIMEOUT=60;OMP_NUM_THREADS=1")
  endforeach()
endforeach()
