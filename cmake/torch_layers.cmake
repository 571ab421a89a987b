# The layers that need LibTorch, and the programs built on them.
include(cmake/torch.cmake)

# Parsing torch's headers costs far more than compiling our code, so all targets share one
# precompiled header and each compiles as one file.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/torch_pch.cpp CONTENT "")
add_library(shardkit_pch OBJECT ${PROJECT_BINARY_DIR}/torch_pch.cpp)
target_link_libraries(shardkit_pch PRIVATE shardkit_torch)
target_precompile_headers(shardkit_pch PRIVATE <torch/torch.h>)
# In place of Release's -O3, unless the flags name a level. The header's must match its users'.
if(NOT CMAKE_CXX_FLAGS MATCHES "-O")
  set(torch_optimisation -O2)
endif()
target_compile_options(shardkit_pch PRIVATE ${torch_optimisation})

function(shardkit_uses_torch target)
  target_link_libraries(${target} PUBLIC shardkit_torch)
  target_precompile_headers(${target} REUSE_FROM shardkit_pch)
  target_compile_options(${target} PRIVATE ${torch_optimisation})
  # Programs get -fPIC like the header, not -fPIE.
  get_target_property(type ${target} TYPE)
  if(type STREQUAL EXECUTABLE)
    target_compile_options(${target} PRIVATE -fPIC)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

add_library(shardkit INTERFACE)
add_library(shardkit::shardkit ALIAS shardkit)
foreach(layer tensor comm fsdp optim state checkpoint)
  add_subdirectory(src/shardkit/${layer})
  shardkit_uses_torch(shardkit_${layer})
  target_link_libraries(shardkit INTERFACE shardkit_${layer})
endforeach()

if(SHARDKIT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  add_subdirectory(src/shardkit/python)
endif()

if(SHARDKIT_TESTS)
  add_subdirectory(tests/device)
  add_subdirectory(tests/engine)
  add_subdirectory(tests/hosts)
  add_subdirectory(tests/gpu)
endif()
