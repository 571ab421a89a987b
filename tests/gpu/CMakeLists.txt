# `make test-gpu` runs it.
add_executable(gpu_tests EXCLUDE_FROM_ALL cuda_test.cpp)
target_link_libraries(gpu_tests PRIVATE shardkit GTest::gmock_main)
shardkit_warnings(gpu_tests)
shardkit_uses_torch(gpu_tests)
