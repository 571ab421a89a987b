shardkit_layer(state
  SOURCES
    dicts.cpp
    exchange.cpp
    findings.cpp
    flatten.cpp
    groups.cpp
    match.cpp
    model.cpp
    optimizer.cpp
    optimizer_kinds.cpp
    parts.cpp
    plain.cpp
    state.cpp
    state_dict.cpp
  USES shardkit_comm shardkit_store)
