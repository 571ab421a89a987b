shardkit_layer(format
  SOURCES
    data_file.cpp
    dcp_flatten.cpp
    dcp_metadata.cpp
    dict.cpp
    elements.cpp
    hugging_face.cpp
    json.cpp
    manifest.cpp
    pickle.cpp
    pickle_bytes.cpp
    pickle_machine.cpp
    pickle_numpy.cpp
    pickle_value.cpp
    pickle_writer.cpp
    safetensors.cpp
    torch_archive.cpp
    torch_legacy.cpp
    torch_tensor.cpp
    tree.cpp
    unreadable.cpp
    value.cpp
    value_json.cpp
    value_text.cpp
    zip.cpp
  USES shardkit_layout
  PRIVATE_USES absl::strings deflate_library nlohmann_json::nlohmann_json utfcpp_headers)
target_compile_definitions(shardkit_format PRIVATE SHARDKIT_VERSION="${PROJECT_VERSION}")
