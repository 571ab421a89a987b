shardkit_layer(layout
  SOURCES
    box.cpp
  USES shardkit_base)
