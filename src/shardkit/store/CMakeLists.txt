shardkit_layer(store
  SOURCES
    block_reader.cpp
    data_file_writer.cpp
    folder.cpp
    holdings.cpp
    merge_trees.cpp
    native_source.cpp
    open.cpp
    save.cpp
    save_copy.cpp
    save_plan.cpp
    source.cpp
  USES shardkit_format shardkit_io)
