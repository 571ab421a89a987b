#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <string>

#include "shardkit/base/channel.h"
#include "shardkit/io/file_system.h"

namespace shardkit::store {

/// Keeps a slow disk from breaking a channel, whose ranks wait only so long for each other.
///
/// Each operation runs on another thread, and meanwhile the caller tells the other ranks that it is
/// still at work. If one operation keeps them waiting for three times the timeout, it is left to
/// its thread and throws, as do all later ones. The channel stays usable either way.
///
/// An object store's operations end by themselves. They run on the caller's thread, which reports
/// from within their waits.
///
/// It is for one thread, and must outlive the files and locks that it gives out.
class WatchedFiles final : public io::FileSystem {
 public:
  /// `timeout` is the channel's. With none, or with one rank, operations are simply passed on.
  WatchedFiles(io::FileSystem& files, Channel& channel, std::chrono::milliseconds timeout);
  WatchedFiles(const WatchedFiles&) = delete;
  WatchedFiles& operator=(const WatchedFiles&) = delete;
  ~WatchedFiles() override;

  /// `Channel::fail_together`, for work on these files. Every rank must call it.
  void fail_together(std::string_view operation, const std::function<void()>& work);
  [[nodiscard]] Channel& channel() const { return *channel_; }
  /// What to open a source on. If operations are only passed on, it may outlive this object.
  [[nodiscard]] io::FileSystem& for_sources() { return worker_ ? *this : *files_; }

  io::ObjectStore* object_store(const std::string& path) override {
    return files_->object_store(path);
  }
  std::unique_ptr<io::ReadableFile> open(const std::string& path) override;
  std::unique_ptr<io::WritableFile> create(const std::string& path) override;
  std::optional<io::FileStatus> status(const std::string& path) override;
  bool is_link(const std::string& path) override;
  std::vector<std::string> list(const std::string& folder) override;
  void rename(const std::string& from, const std::string& to) override;
  void link(const std::string& from, const std::string& to) override;
  bool remove(const std::string& path) override;
  void make_folder(const std::string& path) override;
  void remove_folder_if_empty(const std::string& path) override;
  void sync_folder(const std::string& path) override;
  std::unique_ptr<io::FileLock> try_lock(const std::string& path) override;

 private:
  using Clock = std::chrono::steady_clock;

  struct Ranks {
    bool any_at_work = false;
    bool any_waiting = false;
  };

  struct Worker;
  template <typename File>
  class Handle;
  class Reader;
  class Writer;
  class Lock;

  /// `call` may outlive the caller, so it must own what it uses.
  template <typename Call>
  auto run(const std::string& path, Call call);
  bool is_passed_on(const std::string& path) { return !worker_ || object_store(path) != nullptr; }
  void run_on_worker(const std::string& path, std::function<void()> call);
  /// Tells the others whether this rank is at work. A failure goes to `lost_contact_`.
  Ranks report(bool at_work);
  /// Closing may stall too.
  void close(const std::string& path, std::shared_ptr<void> file);

  io::FileSystem* files_;
  Channel* channel_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Worker> worker_;  ///< Null if operations are passed on.
  std::string_view operation_;      ///< Empty outside `fail_together`.
  Clock::time_point next_report_;
  std::exception_ptr lost_contact_;
  std::string stall_;
};

}  // namespace shardkit::store
