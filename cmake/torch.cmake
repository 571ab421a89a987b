# Imports LibTorch from the interpreter's torch package as the target shardkit_torch.
# TorchConfig.cmake is not used, since a CUDA wheel's demands a CUDA toolkit.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "
import importlib.util, pathlib, runpy, sys
root = pathlib.Path(importlib.util.find_spec('torch').origin).parent
print(root, sys.prefix, runpy.run_path(str(root / 'version.py'))['__version__'], sep=';', end='')"
  OUTPUT_VARIABLE answer RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Run `make build`, give pip "
    "--no-build-isolation, or pass "
    "-DPython_EXECUTABLE=... with one that has, or -DSHARDKIT_TORCH=OFF for the tool alone.")
endif()
list(POP_FRONT answer torch_root python_prefix SHARDKIT_TORCH_VERSION)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)

# A wheel keeps everything in the package; conda moves most of it to the prefix.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h
  PATHS ${torch_root}/include ${python_prefix}/include NO_DEFAULT_PATH NO_CACHE REQUIRED)
foreach(name c10 torch_cpu torch_python)
  find_library(${name}_LIBRARY ${name}
    PATHS ${torch_root}/lib ${python_prefix}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
endforeach()

add_library(shardkit_torch INTERFACE)
target_include_directories(shardkit_torch SYSTEM INTERFACE
  ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(shardkit_torch INTERFACE ${torch_cpu_LIBRARY} ${c10_LIBRARY})

if(SHARDKIT_CUDA)
  find_package(CUDAToolkit REQUIRED)
  # torch's own NCCL comes first, since the header decides the layout of one of its classes.
  find_path(NCCL_INCLUDE_DIR nccl.h
    HINTS ${torch_root}/../nvidia/nccl/include ${python_prefix}/include NO_CACHE REQUIRED)
  add_library(shardkit_torch_cuda INTERFACE)
  target_include_directories(shardkit_torch_cuda SYSTEM INTERFACE
    ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  foreach(name c10_cuda torch_cuda)
    find_library(${name}_LIBRARY ${name}
      PATHS ${torch_root}/lib ${python_prefix}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
    target_link_libraries(shardkit_torch_cuda INTERFACE ${${name}_LIBRARY})
  endforeach()
endif()
