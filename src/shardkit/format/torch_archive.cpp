#include "shardkit/format/torch_archive.h"

#include <algorithm>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/pickle_value.h"
#include "shardkit/format/pickle_writer.h"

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

  [[nodiscard]] bool has_crcs() const { return has_crcs_; }
  [[nodiscard]] bool has(std::string_view name) const { return zip_.entries.contains(full(name)); }
  [[nodiscard]] const ZipEntry& at(std::string_view name) const { return zip_.at(full(name)); }

  [[nodiscard]] TorchArchive::Storage locate(std::string_view name) const {
    return {static_cast<int64_t>(zip_.locate(read_, full(name))),
            static_cast<int64_t>(at(name).size),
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
  std::string bytes = entries.read("data.pkl", kMaxPickleBytes);
  TorchArchive archive{.has_checksums = entries.has_crcs(), .fingerprint = zip_crc(bytes)};
  const Pickle pickle(std::move(bytes));
  archive.tree = decode_pickled_value(pickle, archive.tensors, budget);
  for (const auto& [key, storage] : list_torch_storages(pickle, budget)) {
    const std::string name = "data/" + key;
    const ZipEntry& entry = entries.at(name);
    if (storage.bytes && std::cmp_not_equal(entry.size, *storage.bytes)) {
      fail("the storage ", quote(name), " has ", entry.size, " bytes; expected ", *storage.bytes);
    }
    archive.storages.emplace(key, entries.locate(name));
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

TensorEnvelope::TensorEnvelope(DType dtype, const layout::Shape& shape)
    : pickle_(PickleWriter().tensor(dtype, shape, 0).finish()),
      bytes_(layout::numel(shape) * dtype_size(dtype)),
      before_(write(std::nullopt)),
      after_size_(std::ssize(after(0))) {}

/// Without a CRC, it stops where the elements begin.
std::string TensorEnvelope::write(std::optional<uint32_t> crc) const {
  std::string out;
  TorchArchiveWriter archive([&](std::string_view bytes) { out += bytes; }, pickle_);
  archive.begin_storage(bytes_);
  if (crc) {
    archive.skip_storage(*crc);
    archive.finish();
  }
  return out;
}

}  // namespace shardkit::format
