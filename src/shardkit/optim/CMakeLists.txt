shardkit_layer(optim
  SOURCES
    clip.cpp
    fused.cpp
    optimizers.cpp
  USES shardkit_comm)
