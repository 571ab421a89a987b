#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/io/file_system.h"

namespace shardkit::io {
namespace {

[[noreturn]] void fail_on(std::string_view action, const std::string& path) {
  const int code = errno;
  const std::string text =
      concat("cannot ", action, " ", quote(path), ": ", std::generic_category().message(code));
  if (code == ENOENT || code == ENOTDIR) fail(text);
  fail_inconclusive(text);
}

/// The system would stop reading the path at a NUL, and so act on another file.
const char* system_path(const std::string& path) {
  if (path.find('\0') != std::string::npos) fail("the path ", quote(path), " holds a NUL");
  refuse_url(path);
  return path.c_str();
}

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags)
      : number_(uninterrupted([&] { return ::open(system_path(path), flags | O_CLOEXEC, 0666); })) {
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close();
  }

  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }
  int close() { return ::close(std::exchange(number_, -1)); }

 private:
  int number_;
};

/// Calls `move(vectors, count)`, which returns the bytes that it moved, until all have been moved.
template <typename Buffer, typename Move>
void move_all(std::span<const Buffer> buffers, const Move& move) {
  std::vector<iovec> vectors;
  vectors.reserve(buffers.size());
  for (const Buffer& buffer : buffers) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): iovec serves writes as well as reads
    if (!buffer.empty()) vectors.push_back({const_cast<std::byte*>(buffer.data()), buffer.size()});
  }
  for (size_t next = 0; next < vectors.size();) {
    size_t moved =
        move(&vectors[next], static_cast<int>(std::min<size_t>(vectors.size() - next, IOV_MAX)));
    while (next < vectors.size() && moved >= vectors[next].iov_len) {
      moved -= vectors[next++].iov_len;
    }
    if (moved > 0) {
      vectors[next] = {static_cast<std::byte*>(vectors[next].iov_base) + moved,
                       vectors[next].iov_len - moved};
    }
  }
}

void write_all(const Descriptor& file, const std::string& path, std::span<const Bytes> buffers) {
  move_all(buffers, [&](const iovec* vectors, int count) {
    const ssize_t moved = uninterrupted([&] { return ::writev(file.number(), vectors, count); });
    if (moved <= 0) fail_on("write", path);
    return static_cast<size_t>(moved);
  });
}

void sync_file(const Descriptor& file, const std::string& path) {
  if (uninterrupted([&] { return ::fsync(file.number()); }) != 0) fail_on("sync", path);
}

class PosixReadableFile final : public ReadableFile {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit PosixReadableFile(const std::string& path)
      : path_(path), file_(path, O_RDONLY | O_NONBLOCK) {
    struct stat facts{};
    if (!file_.is_open() || ::fstat(file_.number(), &facts) != 0) fail_on("open", path);
    if (!S_ISREG(facts.st_mode)) fail("cannot open ", quote(path), ": it is not a regular file");
    size_ = facts.st_size;
  }

  [[nodiscard]] int64_t size() const override { return size_; }

  void read_scattered(int64_t offset, std::span<const MutableBytes> buffers) const override {
    move_all(buffers, [&](const iovec* vectors, int count) {
      const ssize_t moved =
          uninterrupted([&] { return ::preadv(file_.number(), vectors, count, offset); });
      if (moved < 0) fail_on("read", path_);
      if (moved == 0) fail("cannot read ", quote(path_), ": it ends before byte ", offset + 1);
      offset += moved;
      return static_cast<size_t>(moved);
    });
  }

  void inspect(int64_t offset, int64_t length,
               const std::function<void(Bytes)>& look) const override {
    constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older headers lack.
    // In whole huge pages, since the kernel can map one of those in a single step.
    const int64_t skipped = offset % kHugePageBytes;
    const auto mapped =
        static_cast<size_t>(((skipped + length) / kHugePageBytes) + 1) * kHugePageBytes;
    void* start = ::mmap(nullptr, mapped, PROT_READ, MAP_PRIVATE, file_.number(), offset - skipped);
    if (start == MAP_FAILED) return ReadableFile::inspect(offset, length, look);
    const auto unmap = [mapped](std::byte* address) { ::munmap(address, mapped); };
    const std::unique_ptr<std::byte, decltype(unmap)> mapping(static_cast<std::byte*>(start),
                                                              unmap);
    // Touching a page that cannot be read would kill the process, so all are fetched first. If that
    // fails, a read gives the bytes or the system's reason.
    const int64_t within_page = skipped % ::getpagesize();
    if (::madvise(mapping.get() + skipped - within_page, within_page + length, kPopulateRead) !=
        0) {
      return ReadableFile::inspect(offset, length, look);
    }
    look(Bytes(mapping.get() + skipped, length));
  }

 private:
  std::string path_;
  Descriptor file_;
  int64_t size_ = 0;
};

class PosixWritableFile final : public WritableFile {
 public:
  explicit PosixWritableFile(const std::string& path)
      : path_(path), file_(path, O_WRONLY | O_CREAT | O_EXCL) {
    if (!file_.is_open()) fail_on("create", path);
  }

  void append_gathered(std::span<const Bytes> buffers) override {
    write_all(file_, path_, buffers);
    for (const Bytes& buffer : buffers) size_ += std::ssize(buffer);
    start_writeback();
  }

  void sync_and_close() override {
    sync_file(file_, path_);
    if (file_.close() != 0 && errno != EINTR) fail_on("close", path_);
  }

 private:
  /// Sets the disk to work while later bytes are still being copied. It waits for nothing, so any
  /// failure is left for fsync to report.
  void start_writeback() {
    constexpr int64_t kStride = int64_t{8} << 20;
    const int64_t end = size_ - (size_ % kStride);
    if (end == started_) return;
    ::sync_file_range(file_.number(), started_, end - started_, SYNC_FILE_RANGE_WRITE);
    started_ = end;
  }

  std::string path_;
  Descriptor file_;
  int64_t size_ = 0;
  int64_t started_ = 0;
};

class PosixFileLock final : public FileLock {
 public:
  // NFS grants an exclusive lock only on a file that is open for writing.
  explicit PosixFileLock(const std::string& path)
      : path_(path), file_(path, O_RDWR | O_NONBLOCK), why_not_open_(errno) {}

  void write_and_sync(Bytes contents) override {
    errno = why_not_open_;
    if (!file_.is_open()) fail_on("open", path_);
    write_all(file_, path_, {&contents, 1});
    sync_file(file_, path_);
  }

  bool acquire() {
    return !file_.is_open() || ::flock(file_.number(), LOCK_EX | LOCK_NB) == 0 ||
           errno != EWOULDBLOCK;
  }

 private:
  std::string path_;
  Descriptor file_;
  int why_not_open_;
};

class PosixFileSystem final : public FileSystem {
 public:
  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    return std::make_unique<PosixReadableFile>(path);
  }

  std::unique_ptr<WritableFile> create(const std::string& path) override {
    return std::make_unique<PosixWritableFile>(path);
  }

  std::optional<FileStatus> status(const std::string& path) override {
    struct stat facts{};
    if (::stat(system_path(path), &facts) == 0) {
      // A file's ctime also moves when it gains or loses a name.
      const timespec time = facts.st_nlink > 1 ? facts.st_mtim : facts.st_ctim;
      const std::chrono::nanoseconds changed =
          std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
      return FileStatus{S_ISDIR(facts.st_mode), facts.st_size,
                        static_cast<uint64_t>(changed.count())};
    }
    if (errno != ENOENT && errno != ENOTDIR) fail_on("look up", path);
    return std::nullopt;
  }

  bool is_link(const std::string& path) override {
    struct stat facts{};
    if (::lstat(system_path(path), &facts) == 0) return S_ISLNK(facts.st_mode);
    if (errno != ENOENT && errno != ENOTDIR) fail_on("look up", path);
    return false;
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(system_path(folder), error), end;
         !error && entry != end; entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    errno = error.value();
    if (error && errno != ENOENT) fail_on("list", folder);
    std::ranges::sort(names);
    return names;
  }

  void rename(const std::string& from, const std::string& to) override {
    if (std::rename(system_path(from), system_path(to)) != 0) fail_on("rename", from);
  }

  void link(const std::string& from, const std::string& to) override {
    if (::linkat(AT_FDCWD, system_path(from), AT_FDCWD, system_path(to), AT_SYMLINK_FOLLOW) != 0)
      fail_on("link to", from);
  }

  bool remove(const std::string& path) override {
    if (::unlink(system_path(path)) == 0) return true;
    if (errno != ENOENT) fail_on("remove", path);
    return false;
  }

  void make_folder(const std::string& path) override {
    if (::mkdir(system_path(path), 0777) != 0 && errno != EEXIST) fail_on("create", path);
  }

  void remove_folder_if_empty(const std::string& path) override {
    if (::rmdir(system_path(path)) == 0) return;
    if (errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST && errno != ENOTDIR) {
      fail_on("remove", path);
    }
  }

  void sync_folder(const std::string& path) override {
    const Descriptor folder(path, O_RDONLY | O_DIRECTORY);
    // A parent such as /home may be searchable but not readable.
    if (!folder.is_open() && errno == EACCES) return;
    if (!folder.is_open()) fail_on("sync", path);
    if (uninterrupted([&] { return ::fsync(folder.number()); }) == 0) return;
    // Some network and FUSE file systems have no such operation, and a parent may be read-only.
    if (errno == EINVAL || errno == ENOTSUP || errno == ENOSYS || errno == EROFS) return;
    fail_on("sync", path);
  }

  std::unique_ptr<FileLock> try_lock(const std::string& path) override {
    auto lock = std::make_unique<PosixFileLock>(path);
    if (!lock->acquire()) return nullptr;
    return lock;
  }
};

}  // namespace

FileSystem& posix_file_system() {
  // Never destroyed: a background save may still be running while the process exits.
  static auto* const files = new PosixFileSystem;
  return *files;
}

}  // namespace shardkit::io
