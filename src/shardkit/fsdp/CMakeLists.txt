shardkit_layer(fsdp
  SOURCES
    collector.cpp
    engine.cpp
    engine_backward.cpp
    engine_compiled.cpp
    gradient.cpp
    group.cpp
    group_gradients.cpp
    sharded_module.cpp
    summary.cpp
    traffic.cpp
    unit.cpp
  USES shardkit_comm shardkit_schedule)
