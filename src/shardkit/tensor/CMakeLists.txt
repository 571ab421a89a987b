shardkit_layer(tensor
  SOURCES
    dim_order.cpp
    dtype.cpp
    edit_watch.cpp
    int8.cpp
    memory.cpp
    pool.cpp
    split.cpp
    stream.cpp
    sum.cpp
    tripwire.cpp
  USES shardkit_layout)
# Its loops must be vectorised.
target_compile_options(shardkit_tensor PRIVATE
  $<$<CXX_COMPILER_ID:GNU>:-ftree-vectorize -fvect-cost-model=dynamic>)
