shardkit_layer(schedule SOURCES pass.cpp USES shardkit_base)
