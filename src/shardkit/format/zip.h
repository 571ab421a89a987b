#pragma once

// The zip archives that torch.save writes: uncompressed entries, with ZIP64 where sizes need it.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit::format {

inline constexpr uint64_t kMaxZipDirectoryBytes = uint64_t{128} << 20;

/// Zip's CRC-32 of `bytes`, continuing from that of the bytes before them.
uint32_t zip_crc(std::string_view bytes, uint32_t so_far = 0);

/// Throws, giving both, if the two differ.
void check_zip_crc(std::string_view subject, uint32_t expected, uint32_t found);

/// Returns exactly `size` bytes from `offset`, or throws. Never asked for any beyond the archive.
using ReadRange = std::function<std::string(uint64_t offset, size_t size)>;

struct ZipEntry {
  uint64_t header_offset = 0;
  uint64_t size = 0;
  uint32_t crc = 0;
};

/// The list of an archive's entries.
struct ZipDirectory {
  std::map<std::string, ZipEntry, std::less<>> entries;
  uint64_t offset = 0;  ///< Where the directory begins, and so where the entries must end.

  static ZipDirectory parse(const ReadRange& read, uint64_t archive_size);

  [[nodiscard]] const ZipEntry& at(std::string_view name) const;

  /// Where an entry's data begins, which only its own header tells.
  [[nodiscard]] uint64_t locate(const ReadRange& read, std::string_view name) const;
};

/// Writes an archive front to back. Each entry's data is aligned to 64 bytes from the archive's
/// start, as `torch.load(mmap=True)` wants.
class ZipWriter {
 public:
  using Sink = std::function<void(std::string_view)>;

  explicit ZipWriter(Sink sink) : sink_(std::move(sink)) {}

  /// Starts an entry, which `append` must then fill with exactly `size` bytes.
  void begin(std::string name, uint64_t size);
  void append(std::string_view bytes);
  void add(std::string name, std::string_view bytes);
  /// In place of `append`, for a caller that writes the entry's bytes itself.
  void skip_entry(uint32_t crc);

  /// Writes the directory.
  void finish();

 private:
  void end_entry();
  void emit(std::string_view bytes);

  Sink sink_;
  uint64_t position_ = 0;
  uint64_t entry_end_ = 0;
  std::vector<std::pair<std::string, ZipEntry>> entries_;
};

}  // namespace shardkit::format
