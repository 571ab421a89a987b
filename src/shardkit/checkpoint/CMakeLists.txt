shardkit_layer(checkpoint
  SOURCES
    checkpoint.cpp
    convert.cpp
    manager.cpp
    read.cpp
    run.cpp
    saver.cpp
    sigterm.cpp
    staging.cpp
  USES shardkit_state)
