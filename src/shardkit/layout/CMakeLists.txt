shardkit_layer(layout
  SOURCES
    box.cpp
    grid.cpp
  USES shardkit_base)
