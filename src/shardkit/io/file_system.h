#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit::io {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

/// The system caches a file in pages of this size where writes cover them whole, and reads or maps
/// those fastest.
inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

struct ByteRange {
  int64_t offset = 0;
  int64_t size = 0;

  [[nodiscard]] int64_t end() const { return offset + size; }
};

class ObjectStore;

// Every call below throws an Error that names the path and gives the system's reason. It is an
// InconclusiveError unless the file is missing, too short or of the wrong kind.

/// Several threads may read at once.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  /// The size when it was opened.
  [[nodiscard]] virtual int64_t size() const = 0;

  /// Fills the buffers, in order, with the bytes from `offset` on. A file that ends first throws.
  virtual void read_scattered(int64_t offset, std::span<const MutableBytes> buffers) const = 0;

  void read(int64_t offset, MutableBytes buffer) const { read_scattered(offset, {&buffer, 1}); }

  /// Shows `look` a range of the file, if possible where the system has it and without a copy.
  virtual void inspect(int64_t offset, int64_t length,
                       const std::function<void(Bytes)>& look) const;

  /// Announces ranges that will be read, perhaps twice. An object store fetches them now, and keeps
  /// them in memory.
  virtual void prefetch(const std::vector<ByteRange>& /*ranges*/) const {}

  /// Checks the range against the file's size before it allocates.
  [[nodiscard]] std::string read_string(int64_t offset, int64_t length) const;
};

/// A new file, written from front to back by one thread.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  /// Before the first byte. An object store chooses the size of its parts by it.
  virtual void expect_size(int64_t /*size*/) {}

  virtual void append_gathered(std::span<const Bytes> buffers) = 0;
  void append(Bytes buffer) { append_gathered({&buffer, 1}); }

  /// Makes the contents survive a loss of power, and closes the file. The name survives only once
  /// its folder has been synced. A file that is destroyed without this call may hold anything.
  virtual void sync_and_close() = 0;
};

/// Held until it is destroyed or the process ends.
class FileLock {
 public:
  virtual ~FileLock() = default;

  /// Gives the locked file, which is empty, durable contents. On SMB a lock is mandatory, and no
  /// other descriptor could write them.
  virtual void write_and_sync(Bytes contents) = 0;
};

struct FileStatus {
  bool is_folder = false;
  int64_t size = 0;
  uint64_t version = 0;  ///< It changes when the file is written to. It has no order.
};

/// The one way in which shardkit touches files, so that tests can fail any operation or forget
/// what was not synced. It may be used from several threads.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  /// The store that holds the path, if one does. See object_files.h for what then differs.
  virtual ObjectStore* object_store(const std::string& /*path*/) { return nullptr; }

  /// Opens a regular file.
  virtual std::unique_ptr<ReadableFile> open(const std::string& path) = 0;
  /// Throws if the path exists: files are replaced by `rename`, never rewritten.
  virtual std::unique_ptr<WritableFile> create(const std::string& path) = 0;

  /// Nothing if the path does not exist. Links are followed.
  virtual std::optional<FileStatus> status(const std::string& path) = 0;
  /// Whether the path, which has no trailing slash, is a symbolic link, even one that leads
  /// nowhere.
  virtual bool is_link(const std::string& path) = 0;
  /// The names in a folder, sorted; none if it does not exist.
  virtual std::vector<std::string> list(const std::string& folder) = 0;

  /// Replaces `to` atomically.
  virtual void rename(const std::string& from, const std::string& to) = 0;
  /// Gives a file a second name, which must not exist.
  virtual void link(const std::string& from, const std::string& to) = 0;
  /// False if there was no such file.
  virtual bool remove(const std::string& path) = 0;

  /// Makes one folder, unless it exists.
  virtual void make_folder(const std::string& path) = 0;
  /// Removes a folder if it exists and is empty.
  virtual void remove_folder_if_empty(const std::string& path) = 0;
  /// Makes what was created, renamed and removed in a folder survive a loss of power.
  virtual void sync_folder(const std::string& path) = 0;

  /// Null if someone else holds the file's advisory lock. It succeeds where the file is missing or
  /// the file system has no locks, so safety must never depend on it.
  virtual std::unique_ptr<FileLock> try_lock(const std::string& path) = 0;
};

FileSystem& posix_file_system();
/// The same, and s3:// URLs.
FileSystem& default_file_system();

bool is_s3_url(std::string_view path);

/// Throws for a URL, also one that a path library has turned into "s3:/bucket" or
/// "/cwd/s3:/bucket". The POSIX file system does so for every path.
void refuse_url(std::string_view path);

/// For work that must not be misled by a later change of directory. It refuses a URL, unless
/// that is one for S3.
std::string absolute_path(const std::string& path);

std::string join_path(std::string_view folder, std::string_view name);
/// "a" for "a/b/", "." for "a", and "/" for "/a".
std::string parent_path(std::string_view path);

/// Makes a folder and any missing parents, durably.
void make_folders(FileSystem& files, const std::string& path);

/// Makes the empty file `path` by creating `first_name`, closing it and renaming it. So a file
/// system that cannot commit is found out before any data is written, and one that shows a file
/// only once it is closed shows this one. False if another process took the file or its folder
/// away.
bool create_by_rename(FileSystem& files, const std::string& first_name, const std::string& path);

/// A whole file. One that is larger than `max_bytes` is refused unread.
std::string read_file(FileSystem& files, const std::string& path, int64_t max_bytes);

}  // namespace shardkit::io
