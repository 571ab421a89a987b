// Include nothing that has inline functions with external linkage: the linker could pick this
// file's copy, with its wide instructions, for a caller on a CPU that lacks them.
#include "shardkit/base/checksum_kernel.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardkit {

uint64_t SHARDKIT_CHECKSUM_KERNEL(const void* data, size_t size) {
  return XXH3_64bits(data, size);
}

}  // namespace shardkit
