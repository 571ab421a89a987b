shardkit_layer(format
  SOURCES
    data_file.cpp
    dict.cpp
    json.cpp
    manifest.cpp
    safetensors.cpp
    tree.cpp
    value.cpp
    value_json.cpp
    value_text.cpp
  USES shardkit_layout
  PRIVATE_USES nlohmann_json::nlohmann_json)
