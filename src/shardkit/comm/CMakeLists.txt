shardkit_layer(comm
  SOURCES
    c10d_transport.cpp
    collectives.cpp
    connect.cpp
    environment.cpp
    gloo_backend.cpp
    gloo_channel.cpp
    mesh.cpp
    placement.cpp
    rendezvous.cpp
    roll_call.cpp
    segment.cpp
    shm_channel.cpp
    shm_ring.cpp
    shm_transport.cpp
    waiter.cpp
  USES shardkit_tensor)
target_include_directories(shardkit_comm SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/gloo_stubs)

# ProcessGroupGloo.hpp includes these, and torch ships none of them. gloo_backend.cpp declares the
# little that it needs from them.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/gloo_stubs/gloo/${header}.h CONTENT "")
endforeach()
