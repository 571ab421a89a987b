#pragma once

#include <functional>
#include <string>

#include "shardkit/io/object_store.h"

namespace shardkit::io {

/// A file system, but for the paths that lie in object stores.
class RoutedFiles final : public FileSystem {
 public:
  /// Gives null for a path of the file system.
  using Route = std::function<ObjectStore*(const std::string& path)>;

  RoutedFiles(FileSystem& local, Route route) : local_(&local), route_(std::move(route)) {}

  ObjectStore* object_store(const std::string& path) override { return route_(path); }
  std::unique_ptr<ReadableFile> open(const std::string& path) override;
  std::unique_ptr<WritableFile> create(const std::string& path) override;
  std::optional<FileStatus> status(const std::string& path) override;
  bool is_link(const std::string& path) override;
  std::vector<std::string> list(const std::string& folder) override;
  void rename(const std::string& from, const std::string& to) override;
  void link(const std::string& from, const std::string& to) override;
  bool remove(const std::string& path) override;
  void make_folder(const std::string& path) override;
  void remove_folder_if_empty(const std::string& path) override;
  void sync_folder(const std::string& path) override;
  std::unique_ptr<FileLock> try_lock(const std::string& path) override;

 private:
  std::shared_ptr<FileSystem> files_of(const std::string& path);

  FileSystem* local_;
  Route route_;
};

}  // namespace shardkit::io
