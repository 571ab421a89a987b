shardkit_layer(optim
  SOURCES
    clip.cpp
    fused.cpp
    muon.cpp
    muon_plan.cpp
    optimizers.cpp
  USES shardkit_comm)
