// Any bytes decode to entries or an Error, and entries survive being written again.
#include <cstdlib>

#include "shardkit/base/fail.h"
#include "shardkit/format/dcp_metadata.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit::format;
  std::vector<DcpEntry> entries;
  try {
    entries = decode_dcp_metadata(std::string(data, data + size));
  } catch (const shardkit::Error&) {
    return 0;
  }
  if (decode_dcp_metadata(encode_dcp_metadata(entries)) != entries) std::abort();
  return 0;
}
