shardkit_layer(checkpoint
  SOURCES
    arena.cpp
    backup.cpp
    checkpoint.cpp
    convert.cpp
    load.cpp
    manager.cpp
    run.cpp
    saver.cpp
    sigterm.cpp
    staging.cpp
  USES shardkit_state)
