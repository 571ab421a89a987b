shardkit_layer(checkpoint
  SOURCES
    arena.cpp
    convert.cpp
    load.cpp
    manager.cpp
    saver.cpp
    sigterm.cpp
    snapshotter.cpp
    staging.cpp
  USES shardkit_state)
