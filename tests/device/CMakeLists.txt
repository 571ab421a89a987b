# The checking device: a library for the C++ tests, and an extension for checking_device.py.
add_library(checking_device STATIC EXCLUDE_FROM_ALL
  allocator.cpp backend.cpp operators.cpp order.cpp runtime.cpp)
target_include_directories(checking_device INTERFACE ..)
shardkit_warnings(checking_device)
shardkit_uses_torch(checking_device)

if(SHARDKIT_PYTHON)
  Python_add_library(_checking_device MODULE WITH_SOABI module.cpp)
  target_link_libraries(_checking_device PRIVATE checking_device ${torch_python_LIBRARY})
  shardkit_warnings(_checking_device)
  shardkit_uses_torch(_checking_device)
  shardkit_test_program(_checking_device)
endif()

# A program of its own, since the device becomes the whole process's accelerator.
add_executable(device_tests training_test.cpp ../engine/main.cpp)
target_link_libraries(device_tests PRIVATE shardkit checking_device GTest::gmock)
shardkit_warnings(device_tests)
shardkit_uses_torch(device_tests)
shardkit_test_program(device_tests)
if(torch_optimisation)
  target_compile_options(device_tests PRIVATE -Og)
endif()
foreach(ranks 1 4)
  add_test(NAME device_${ranks} COMMAND shardkit_cli run -n ${ranks} $<TARGET_FILE:device_tests>)
  set_tests_properties(device_${ranks} PROPERTIES
    ENVIRONMENT "SHARDKIT_TIMEOUT=60;OMP_NUM_THREADS=1")
endforeach()
