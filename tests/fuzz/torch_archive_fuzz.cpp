// A torch.save file of either format. Whatever is accepted lies inside the file.
#include <algorithm>
#include <cstdlib>

#include "shardkit/base/fail.h"
#include "shardkit/format/torch_legacy.h"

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
    const std::string head = read(0, std::min<size_t>(size, kLegacyTorchHeadBytes));
    const auto parse = is_legacy_torch_save(head) ? parse_legacy_torch_save : TorchArchive::parse;
    const TorchArchive archive = parse(read, static_cast<int64_t>(size), budget);
    for (const auto& [name, storage] : archive.storages) {
      require_inside(storage.offset, storage.bytes);
    }
    for (const TorchTensor& tensor : archive.tensors) {
      if (!archive.storages.contains(tensor.storage)) std::abort();
    }
  } catch (const shardkit::Error&) {
    return 0;
  }
  return 0;
}
