shardkit_layer(io
  SOURCES
    file_system.cpp
    posix_file_system.cpp
  USES shardkit_base)
