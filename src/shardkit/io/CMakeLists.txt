shardkit_layer(io
  SOURCES
    file_system.cpp
    object_files.cpp
    object_reader.cpp
    posix_file_system.cpp
    routed_files.cpp
    socket.cpp
  USES shardkit_base)

if(TARGET AWS::aws-c-s3 AND SHARDKIT_S3_CLIENT_SERVES)
  target_sources(shardkit_io PRIVATE s3/bucket.cpp s3/client.cpp s3/settings.cpp)
  target_link_libraries(shardkit_io PRIVATE AWS::aws-c-s3)
else()
  target_sources(shardkit_io PRIVATE s3/none.cpp)
endif()
