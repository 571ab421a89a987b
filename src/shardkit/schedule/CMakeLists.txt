shardkit_layer(schedule SOURCES budget.cpp pass.cpp USES shardkit_base)
