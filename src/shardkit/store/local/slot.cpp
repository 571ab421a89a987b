#include "shardkit/store/local/slot.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <utility>

#include "shardkit/base/checked.h"
#include "shardkit/base/checksum.h"

namespace shardkit::store::local {
namespace {

constexpr int64_t kLabelPage = 4096;

struct Front {
  Label label;
  io::ByteRange extents;
  io::ByteRange manifest;
  uint64_t extents_checksum = 0;
  uint64_t own_checksum = 0;

  [[nodiscard]] uint64_t compute_checksum() const {
    constexpr uint64_t kLayoutVersion = 1;
    return checksum(this, offsetof(Front, own_checksum)) + kLayoutVersion;
  }
};

class SlotFile {
 public:
  explicit SlotFile(const std::string& path, int flags = 0)
      : path_(path), number_(::open(path.c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0600)) {
    if (number_ < 0) fail_errno("cannot open " + quote(path));
  }
  SlotFile(const SlotFile&) = delete;
  SlotFile& operator=(const SlotFile&) = delete;
  ~SlotFile() { close(number_); }

  [[nodiscard]] int number() const { return number_; }

  /// Returns the end.
  int64_t write(int64_t offset, io::Bytes bytes) const {
    while (!bytes.empty()) {
      const ssize_t written =
          TEMP_FAILURE_RETRY(pwrite(number_, bytes.data(), bytes.size(), offset));
      if (written <= 0) fail_errno("cannot write " + quote(path_));
      offset += written;
      bytes = bytes.subspan(written);
    }
    return offset;
  }

  void write_front(const Front& front) const { write(0, std::as_bytes(std::span(&front, 1))); }

 private:
  std::string path_;
  int number_;
};

}  // namespace

std::string SlotName::path(const std::string& folder) const {
  return io::join_path(folder, concat(is_copy != 0 ? "copy-" : "own-", index, "-", side));
}

std::vector<SlotName> SlotName::list(const std::string& folder) {
  std::vector<SlotName> slots;
  for (const std::string& name : io::posix_file_system().list(folder)) {
    const SlotName slot{name.starts_with("copy-") ? 1 : 0,
                        std::strtoll(name.c_str() + name.find('-') + 1, nullptr, 10),
                        name.ends_with('1') ? 1 : 0};
    if (slot.path(folder) == io::join_path(folder, name)) slots.push_back(slot);
  }
  return slots;
}

void make_private_folder(const std::string& path) {
  struct stat facts{};
  if (lstat(path.c_str(), &facts) != 0) {
    io::make_folders(io::posix_file_system(), io::parent_path(path));
    if ((mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) || lstat(path.c_str(), &facts) != 0)
      fail_errno("cannot create " + quote(path));
  }
  if (!S_ISDIR(facts.st_mode) || facts.st_uid != geteuid() || (facts.st_mode & 0077) != 0)
    fail(quote(path), " is not a folder that this user alone can use; remove it");
}

io::MutableBytes SlotWriter::begin(const std::string& folder, SlotName pair, uint64_t keep,
                                   int64_t size) {
  make_private_folder(folder);
  pair.side = 0;
  const std::unique_ptr<SlotReader> first = SlotReader::open(pair.path(folder));
  pair.side = first && first->label().id == keep ? 1 : 0;
  Side& side = sides_.at(pair.side);
  begun_ = &side;

  side.path = pair.path(folder);
  struct stat facts{};
  const int64_t total = kLabelPage + size;
  if (side.mapping && side.size == size && lstat(side.path.c_str(), &facts) == 0 &&
      facts.st_ino == side.inode && facts.st_size >= total) {
    SlotFile(side.path).write_front({});
  } else {
    // A new file, since another process, such as a rank that was frozen, may have the old one
    // mapped.
    side.mapping.reset();
    unlink(side.path.c_str());
    const SlotFile file(side.path, O_CREAT | O_EXCL);
    fstat(file.number(), &facts);
    // Or a full file system would kill the process at its first write to the memory.
    errno = posix_fallocate(file.number(), 0, total);
    if (const int reason = errno; reason != 0) {
      unlink(side.path.c_str());
      errno = reason;
      fail_errno(concat("cannot make room for ", size, " bytes in ", quote(side.path)));
    }
    void* memory =
        mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.number(), 0);
    if (memory == MAP_FAILED) fail_errno("cannot map " + quote(side.path));
    side.mapping = {static_cast<std::byte*>(memory),
                    [total](std::byte* start) { munmap(start, total); }};
    side.inode = facts.st_ino;
    side.size = size;
  }
  return {side.mapping.get() + kLabelPage, static_cast<size_t>(size)};
}

void SlotWriter::seal(const Label& label, std::span<const io::Bytes> data_file,
                      std::string_view manifest) {
  const SlotFile file(begun_->path);
  struct stat facts{};
  if (fstat(file.number(), &facts) != 0 || facts.st_ino != begun_->inode)
    fail(quote(begun_->path),
         " was replaced while it was being written; another job uses this folder");
  const std::byte* start = begun_->mapping.get();
  const int64_t mapped = kLabelPage + begun_->size;
  int64_t end = mapped;
  std::vector<io::ByteRange> extents;
  for (const io::Bytes& part : data_file) {
    const bool lies_here =
        std::less_equal()(start, part.data()) && std::less()(part.data(), start + mapped);
    const int64_t offset =
        lies_here ? part.data() - start : std::exchange(end, file.write(end, part));
    if (extents.empty() || extents.back().end() != offset) extents.push_back({offset, 0});
    extents.back().size += std::ssize(part);
  }
  const io::Bytes table = std::as_bytes(std::span(extents));
  Front front{label,
              {end, std::ssize(table)},
              {end + std::ssize(table), std::ssize(manifest)},
              checksum(table.data(), table.size())};
  front.own_checksum = front.compute_checksum();
  end = file.write(file.write(end, table), io::as_bytes(manifest));
  if (ftruncate(file.number(), end) != 0) fail_errno("cannot write " + quote(begun_->path));
  file.write_front(front);
}

std::unique_ptr<SlotReader> SlotReader::open(const std::string& path) try {
  auto slot = std::make_unique<SlotReader>();
  slot->file_ = io::posix_file_system().open(path);
  Front front;
  slot->file_->read(0, std::as_writable_bytes(std::span(&front, 1)));
  if (front.own_checksum != front.compute_checksum()) return nullptr;
  const std::string table = slot->file_->read_string(front.extents.offset, front.extents.size);
  if (checksum(table) != front.extents_checksum) return nullptr;
  slot->label_ = front.label;
  slot->manifest_ = front.manifest;
  slot->extents_.resize(table.size() / sizeof(io::ByteRange));
  table.copy(reinterpret_cast<char*>(slot->extents_.data()),
             std::span(slot->extents_).size_bytes());
  for (const io::ByteRange& extent : slot->extents_)
    slot->starts_.push_back(checked_add(slot->starts_.back(), extent.size));
  return slot;
} catch (const Error&) {
  return nullptr;
}

std::string SlotReader::read_manifest() const {
  return file_->read_string(manifest_.offset, manifest_.size);
}

io::ByteRange SlotReader::locate(int64_t offset) const {
  if (offset < 0 || offset >= size()) fail("a snapshot of ", size(), " bytes has no byte ", offset);
  const size_t extent = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
  return {extents_[extent].offset + offset - starts_[extent], starts_[extent + 1] - offset};
}

void SlotReader::read_scattered(int64_t offset, std::span<const io::MutableBytes> buffers) const {
  for (io::MutableBytes rest : buffers) {
    while (!rest.empty()) {
      const io::ByteRange place = locate(offset);
      const io::MutableBytes some = rest.first(std::min(std::ssize(rest), place.size));
      file_->read(place.offset, some);
      offset += std::ssize(some);
      rest = rest.subspan(some.size());
    }
  }
}

void SlotReader::inspect(int64_t offset, int64_t length,
                         const std::function<void(io::Bytes)>& look) const {
  const io::ByteRange place = locate(offset);
  length <= place.size ? file_->inspect(place.offset, length, look)
                       : ReadableFile::inspect(offset, length, look);
}

}  // namespace shardkit::store::local
