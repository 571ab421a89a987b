// The zip and the pickle of a torch.save file. Whatever is accepted lies inside the file.
#include <cstdlib>

#include "shardkit/base/fail.h"
#include "shardkit/format/torch_archive.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit::format;
  const auto require_inside = [&](uint64_t offset, uint64_t count) {
    if (offset > size || count > size - offset) std::abort();
  };
  const ReadRange read = [&](uint64_t offset, size_t count) {
    require_inside(offset, count);
    return std::string(data + offset, data + offset + count);
  };
  try {
    ExpansionBudget budget;
    const auto archive = TorchArchive::parse(read, static_cast<int64_t>(size), budget);
    for (size_t i = 0; i < archive.tensors.size(); ++i) {
      require_inside(archive.storages[i].offset, archive.tensors[i].storage_bytes);
    }
  } catch (const shardkit::Error&) {
    return 0;
  }
  return 0;
}
