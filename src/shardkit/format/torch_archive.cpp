#include "shardkit/format/torch_archive.h"

#include <algorithm>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/pickle_value.h"

namespace shardkit::format {
namespace {

/// An archive's entries, which all lie in one folder of any name.
class ArchiveEntries {
 public:
  ArchiveEntries(const ReadRange& read, int64_t size)
      : read_(read), zip_(ZipDirectory::parse(read, size)) {
    if (!zip_.entries.empty()) {
      const std::string& first = zip_.entries.begin()->first;
      folder_ = first.substr(0, first.find('/') + 1);
    }
    // One damaged CRC cannot turn the checks off, since the version entry's is never 0.
    has_crcs_ = std::ranges::any_of(zip_.entries, [](const auto& e) { return e.second.crc != 0; });
  }

  [[nodiscard]] bool has(std::string_view name) const { return zip_.entries.contains(full(name)); }
  [[nodiscard]] const ZipEntry& at(std::string_view name) const { return zip_.at(full(name)); }

  [[nodiscard]] TorchArchive::Storage locate(std::string_view name) const {
    return {static_cast<int64_t>(zip_.locate(read_, full(name))),
            has_crcs_ ? std::optional(at(name).crc) : std::nullopt};
  }

  [[nodiscard]] std::string read(std::string_view name, uint64_t max_bytes) const {
    const uint64_t size = at(name).size;
    if (size > max_bytes)
      fail_inconclusive(name, " has ", size, " bytes, but the limit is ", max_bytes);
    const TorchArchive::Storage place = locate(name);
    std::string bytes = read_(place.offset, size);
    if (place.crc) check_zip_crc(name, *place.crc, zip_crc(bytes));
    return bytes;
  }

 private:
  [[nodiscard]] std::string full(std::string_view name) const {
    return folder_ + std::string(name);
  }

  const ReadRange& read_;
  ZipDirectory zip_;
  std::string folder_;
  bool has_crcs_ = true;
};

}  // namespace

TorchArchive TorchArchive::parse(const ReadRange& read, int64_t size, ExpansionBudget& budget) {
  const ArchiveEntries entries(read, size);
  if (entries.has("byteorder") && entries.read("byteorder", 16) != "little") {
    fail_inconclusive("it was saved on a big-endian machine, which is not supported");
  }
  std::string pickle = entries.read("data.pkl", kMaxPickleBytes);
  TorchArchive archive{.fingerprint = zip_crc(pickle)};
  archive.tree = decode_pickled_value(Pickle(std::move(pickle)), archive.tensors, budget);
  for (const TorchTensor& tensor : archive.tensors) {
    const std::string name = "data/" + tensor.storage;
    const ZipEntry& entry = entries.at(name);
    if (std::cmp_not_equal(entry.size, tensor.storage_bytes)) {
      fail("the storage ", quote(name), " has ", entry.size, " bytes; expected ",
           tensor.storage_bytes);
    }
    archive.storages.push_back(entries.locate(name));
    archive.fingerprint = zip_crc(std::to_string(entry.crc), archive.fingerprint);
  }
  return archive;
}

TorchArchiveWriter::TorchArchiveWriter(ZipWriter::Sink sink, std::string_view pickle)
    : zip_(std::move(sink)) {
  zip_.add("archive/data.pkl", pickle);
  zip_.add("archive/byteorder", "little");
}

void TorchArchiveWriter::begin_storage(int64_t bytes) {
  zip_.begin("archive/data/" + std::to_string(storages_++), bytes);
}

void TorchArchiveWriter::finish() {
  zip_.add("archive/version", "3\n");
  zip_.finish();
}

}  // namespace shardkit::format
