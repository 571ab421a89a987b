shardkit_layer(layout
  SOURCES
    geometry.cpp
    grid.cpp
  USES shardkit_base)
