shardkit_layer(comm
  SOURCES
    address.cpp
    c10d_transport.cpp
    collectives.cpp
    connect.cpp
    custom.cpp
    device_reducer.cpp
    device_watchdog.cpp
    environment.cpp
    gather_bucket.cpp
    gloo_backend.cpp
    gloo_channel.cpp
    host_collectives.cpp
    host_reducer.cpp
    int8_collectives.cpp
    meeting.cpp
    mesh.cpp
    placement.cpp
    reducer.cpp
    rendezvous.cpp
    roll_call.cpp
    segment.cpp
    shm_channel.cpp
    shm_ring.cpp
    shm_transport.cpp
    sockets.cpp
    waiter.cpp
  USES shardkit_tensor shardkit_io)
target_include_directories(shardkit_comm SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/gloo_stubs)

# ProcessGroupGloo.hpp includes these, and torch ships none of them. gloo_backend.cpp declares the
# little that it needs from them.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/gloo_stubs/gloo/${header}.h CONTENT "")
endforeach()

if(SHARDKIT_CUDA)
  target_sources(shardkit_comm PRIVATE accelerator_backend_nccl.cpp)
  set_source_files_properties(accelerator_backend_nccl.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(shardkit_comm PRIVATE shardkit_torch_cuda)
else()
  target_sources(shardkit_comm PRIVATE accelerator_backend_none.cpp)
endif()
