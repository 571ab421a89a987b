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
