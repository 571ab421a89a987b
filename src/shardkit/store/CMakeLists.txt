shardkit_layer(store
  SOURCES
    open.cpp
    source.cpp
  USES shardkit_format shardkit_io)
