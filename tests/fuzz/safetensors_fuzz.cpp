// Any file is refused with an Error, or its header survives being written and read again.
#include <cstdlib>

#include "shardkit/base/fail.h"
#include "shardkit/format/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit::format;
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  SafetensorsHeader header;
  int64_t data_size = 0;
  try {
    const int64_t length = decode_safetensors_length(file, std::ssize(file));
    data_size = std::ssize(file) - kSafetensorsPrefix - length;
    header = decode_safetensors_header(file.substr(kSafetensorsPrefix, length), data_size);
  } catch (const shardkit::Error&) {
    return 0;
  }
  const std::string json = encode_safetensors_header(header).substr(kSafetensorsPrefix);
  const SafetensorsHeader again = decode_safetensors_header(json, data_size);
  if (again.entries != header.entries || again.metadata != header.metadata) std::abort();
  return 0;
}
