// The input is a manifest, and optionally a NUL and the index of a data file. Checksums are made
// right, so that mutations reach the parsers. What is accepted must survive being written again.
#include <cstdlib>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/format/data_file.h"
#include "shardkit/format/manifest.h"
#include "shardkit/format/tree.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit::format;
  std::string_view input(reinterpret_cast<const char*>(data), size);
  if (input.starts_with(kManifestMagic)) input.remove_prefix(input.find('\n') + 1);
  const std::string_view body = input.substr(0, input.find('\0'));
  Manifest manifest;
  try {
    manifest = decode_manifest(seal_manifest(body));
  } catch (const shardkit::Error&) {
    return 0;
  }
  const Manifest again = decode_manifest(encode_manifest(manifest));
  if (again.tree != manifest.tree || again.tensors != manifest.tensors ||
      again.files != manifest.files || name_tensors(again.tree) != name_tensors(manifest.tree)) {
    std::abort();
  }

  // An empty safetensors header, then the index.
  std::string head(8, '\0');
  head += input.substr(std::min(input.size(), body.size() + 1));
  for (auto [number, record] : manifest.files) {
    record.head_checksum = shardkit::checksum(head);
    try {
      decode_data_file_head(head, number, record, manifest.tensors, manifest.packing);
    } catch (const shardkit::Error&) {
      continue;
    }
  }
  return 0;
}
