// A weight index, and DCP's sharding information: the input is tried as both.
#include <cstdlib>

#include "shardkit/base/fail.h"
#include "shardkit/format/hugging_face.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit::format;
  const std::string text(data, data + size);
  WeightMap index;
  try {
    if (text.find("weight_map") == std::string::npos) decode_sharding_info(text);
    index = decode_weight_index(text);
  } catch (const shardkit::Error&) {
    return 0;
  }
  if (decode_weight_index(encode_weight_index(index, 0)) != index) std::abort();
  return 0;
}
