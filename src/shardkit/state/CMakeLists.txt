shardkit_layer(state
  SOURCES
    dcp_quirks.cpp
    dicts.cpp
    exchange.cpp
    findings.cpp
    local_tensor.cpp
    match.cpp
    model.cpp
    near_keys.cpp
    optimizer.cpp
    optimizer_dict.cpp
    optimizer_kinds.cpp
    plain.cpp
    state.cpp
    state_dict.cpp
    undo.cpp
  USES shardkit_optim shardkit_store)
