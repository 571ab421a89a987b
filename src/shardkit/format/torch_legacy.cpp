#include "shardkit/format/torch_legacy.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "shardkit/base/checked.h"
#include "shardkit/format/little_endian.h"
#include "shardkit/format/pickle_value.h"

namespace shardkit::format {
namespace {

/// Takes the parts of a file from its front.
class LegacyReader {
 public:
  LegacyReader(const ReadRange& read, int64_t size) : read_(read), size_(size) {}

  /// Only decoding a pickle shows where it ends, so ever longer stretches are tried.
  std::unique_ptr<Pickle> pickle() {
    const auto most = std::min<int64_t>(size_ - position_, kMaxPickleBytes);
    for (int64_t length = 4096;; length *= 4) {
      if (auto found = Pickle::from_front(read_(position_, std::min(length, most)))) {
        position_ += static_cast<int64_t>(found->size());
        return found;
      }
      if (length < most) continue;
      if (most == size_ - position_) fail("it is cut short in the pickle at byte ", position_);
      fail_inconclusive("a pickle is longer than the limit of ", kMaxPickleBytes, " bytes");
    }
  }

  TorchArchive::Storage storage(const TorchStorage& expected) {
    constexpr int64_t kCountBytes = 8;
    const std::string field = read_(skip(kCountBytes, expected), kCountBytes);
    const uint64_t count = FieldReader(field, "").number(kCountBytes);
    if (std::cmp_not_equal(count, expected.elements)) {
      fail("the storage ", quote(expected.name), " has ", count, " elements; expected ",
           expected.elements);
    }
    if (!expected.bytes) {
      fail_inconclusive("the storage ", quote(expected.name), " is of an unknown class, so those ",
                        "after it cannot be found; load it with torch.load and save it again");
    }
    return {.offset = skip(*expected.bytes, expected), .bytes = *expected.bytes};
  }

 private:
  int64_t skip(int64_t bytes, const TorchStorage& storage) {
    if (bytes > size_ - position_) {
      fail("it is cut short: the storage ", quote(storage.name), " needs ", bytes,
           " bytes from byte ", position_, " of ", size_);
    }
    return std::exchange(position_, position_ + bytes);
  }

  const ReadRange& read_;
  int64_t size_;
  int64_t position_ = 0;
};

}  // namespace

bool is_legacy_torch_save(std::string_view head) {
  // The magic number, after the few bytes with which a pickle of any protocol begins.
  constexpr std::string_view kMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  return head.starts_with('\x80') &&
         head.substr(0, kLegacyTorchHeadBytes).find(kMagic) != std::string_view::npos;
}

TorchArchive parse_legacy_torch_save(const ReadRange& read, int64_t size, ExpansionBudget& budget) {
  constexpr int64_t kVersion = 1001;
  LegacyReader in(read, size);
  in.pickle();
  if (const int64_t version = in.pickle()->root().integer(); version != kVersion) {
    fail("it has the version ", version, "; expected ", kVersion);
  }
  in.pickle();  // The machine does not matter: storages are little-endian on all.
  const std::unique_ptr<Pickle> state = in.pickle();
  TorchArchive archive{.has_checksums = false};
  archive.tree = decode_pickled_value(*state, archive.tensors, budget);

  const TorchStorages expected = list_torch_storages(*state, budget);
  const std::unique_ptr<Pickle> names = in.pickle();
  for (const PickleNode* name : names->root().as(PickleNode::Kind::kList).items()) {
    const auto found = expected.find(name->string());
    if (found == expected.end() || archive.storages.contains(found->first)) {
      fail("it lists the storage ", quote(name->string()), " twice, or has no use for it");
    }
    archive.storages.emplace(found->first, in.storage(found->second));
  }
  for (const auto& [name, storage] : expected) {
    if (!archive.storages.contains(name)) fail("it lacks the storage ", quote(name));
  }
  return archive;
}

}  // namespace shardkit::format
