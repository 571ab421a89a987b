shardkit_layer(base
  SOURCES
    channel.cpp
    error.cpp
    interrupt.cpp
  USES Threads::Threads)
