# What `cmake --install` and pip's wheel hold.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  install(TARGETS shardkit_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(TARGETS shardkit_python DESTINATION shardkit)
  install(FILES ${PROJECT_BINARY_DIR}/_built_for.txt DESTINATION shardkit)
  return()
endif()

install(TARGETS shardkit_cli)
if(NOT SHARDKIT_TORCH)
  return()
endif()

# One library, so that a user's project needs to know nothing of our layers and their dependencies.
add_library(shardkit_shared SHARED)
foreach(layer base layout io format store schedule tensor comm fsdp optim state checkpoint)
  target_sources(shardkit_shared PRIVATE $<TARGET_OBJECTS:shardkit_${layer}>)
endforeach()
target_link_libraries(shardkit_shared PRIVATE shardkit)
set_target_properties(shardkit_shared PROPERTIES
  OUTPUT_NAME shardkit VERSION ${PROJECT_VERSION} INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS shardkit_shared EXPORT shardkit)

# shardkit.h and what it includes. Other headers are internal.
foreach(header
    shardkit.h
    base/error.h
    checkpoint/checkpoint.h checkpoint/convert.h checkpoint/manager.h
    comm/mesh.h
    format/value.h
    fsdp/fully_shard.h fsdp/options.h fsdp/sharded_module.h fsdp/summary.h fsdp/tensor_walk.h
    layout/box.h
    optim/clip.h optim/muon_options.h optim/optimizers.h
    state/dicts.h state/local_tensor.h state/plain.h state/request.h state/state.h
    state/state_dict.h
    store/convert_result.h store/rename.h)
  get_filename_component(folder shardkit/${header} DIRECTORY)
  install(FILES src/shardkit/${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/${folder})
endforeach()

# The library is bound to the torch that it was built against, so the package names that one.
get_target_property(torch_includes shardkit_torch INTERFACE_INCLUDE_DIRECTORIES)
get_target_property(torch_libraries shardkit_torch INTERFACE_LINK_LIBRARIES)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardkit)
set_target_properties(shardkit_shared PROPERTIES EXPORT_NAME shardkit)
target_include_directories(shardkit_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(shardkit_shared INTERFACE cxx_std_20)
install(EXPORT shardkit NAMESPACE shardkit:: FILE targets.cmake DESTINATION ${package_folder})
configure_file(cmake/shardkit-config.cmake.in shardkit-config.cmake @ONLY)
write_basic_package_version_file(shardkit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardkit-config.cmake
  ${PROJECT_BINARY_DIR}/shardkit-config-version.cmake DESTINATION ${package_folder})
