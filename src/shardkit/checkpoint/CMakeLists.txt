shardkit_layer(checkpoint
  SOURCES
    checkpoint.cpp
    manager.cpp
    read.cpp
    saver.cpp
    sigterm.cpp
    staging.cpp
  USES shardkit_state)
