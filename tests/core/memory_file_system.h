#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardkit/io/file_system.h"

namespace shardkit::test {

/// A file system that promises no more than POSIX does, and lets a test step in at any operation.
/// Paths are absolute, with no trailing slash.
class MemoryFileSystem final : public io::FileSystem {
 public:
  /// It may throw, or use the file system itself.
  using Hook = std::function<void(std::string_view operation, const std::string& path)>;

  Hook before;  ///< If it throws, the operation has no effect.
  Hook after;   ///< If it throws, the operation has taken effect all the same.
  bool has_locks = true;
  bool locks_are_mandatory = false;  ///< As on SMB: only the lock's descriptor may use the file.
  bool shows_open_files = true;      ///< On gcsfuse, a new file appears only once it is closed.
  std::atomic<int64_t> bytes_read = 0;

  MemoryFileSystem();

  /// What a machine might find after losing power now. Bit i of `survivors` says whether the ith
  /// change to a folder that was not synced is there, in whatever order they were made. A file that
  /// was not synced has lost half of its bytes.
  [[nodiscard]] std::unique_ptr<MemoryFileSystem> after_power_loss(uint64_t survivors) const;
  [[nodiscard]] size_t unsynced_changes() const;

  /// The bytes of a file, for a test to damage.
  std::string& contents(const std::string& path);

  std::unique_ptr<io::ReadableFile> open(const std::string& path) override;
  std::unique_ptr<io::WritableFile> create(const std::string& path) override;
  std::optional<io::FileStatus> status(const std::string& path) override;
  bool is_link(const std::string& /*path*/) override { return false; }
  std::vector<std::string> list(const std::string& folder) override;
  void rename(const std::string& from, const std::string& to) override;
  void link(const std::string& from, const std::string& to) override;
  bool remove(const std::string& path) override;
  void make_folder(const std::string& path) override;
  void remove_folder_if_empty(const std::string& path) override;
  void sync_folder(const std::string& path) override;
  std::unique_ptr<io::FileLock> try_lock(const std::string& path) override;

 private:
  class Reader;
  class Writer;
  class Lock;

  struct Node {
    explicit Node(bool is_folder = false, bool synced = false, std::string bytes = "")
        : is_folder(is_folder), synced(synced), bytes(std::move(bytes)) {}

    bool is_folder;
    bool synced;
    std::atomic<bool> locked = false;
    std::string bytes;
  };

  using Names = std::map<std::string, std::shared_ptr<Node>>;

  /// An atomic change to one folder. Either path may be empty.
  struct Change {
    std::string removed;
    std::string added;
    std::shared_ptr<Node> node;

    void apply(Names& names) const;
  };

  void operate(std::string_view operation, const std::string& path,
               const std::function<void()>& effect);
  void record(const Change& change);
  [[nodiscard]] std::shared_ptr<Node> existing(const std::string& path) const;
  [[nodiscard]] std::vector<std::string> children(const std::string& folder) const;

  mutable std::mutex mutex_;
  Names names_;
  Names durable_names_;
  std::vector<Change> unsynced_;
};

}  // namespace shardkit::test
