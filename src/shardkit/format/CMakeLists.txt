shardkit_layer(format
  SOURCES
    dict.cpp
    json.cpp
    safetensors.cpp
    tree.cpp
    value.cpp
    value_text.cpp
  USES shardkit_layout
  PRIVATE_USES nlohmann_json::nlohmann_json)
