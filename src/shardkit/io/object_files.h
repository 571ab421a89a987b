#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/io/object_store.h"

namespace shardkit::io {

class ObjectReader;

/// An object store as a file system. A folder exists while it has objects, `create` and `rename`
/// replace what is there, and `rename` is a copy and a removal. So nothing can be committed by
/// these calls: store/bucket.cpp does that.
///
/// It lists a folder once, and answers from that until it changes something itself. So it is for
/// one operation, on one thread.
class ObjectFiles final : public FileSystem {
 public:
  /// `folder`, which need not be one, is looked up by listing it.
  ObjectFiles(ObjectStore& store, std::string folder);

  /// Whether a listing that it has used is no longer true.
  bool is_stale();
  /// The folder's listing.
  const std::vector<ObjectInfo>& objects(const std::string& folder);

  ObjectStore* object_store(const std::string& /*path*/) override { return store_; }
  std::unique_ptr<ReadableFile> open(const std::string& path) override;
  std::unique_ptr<WritableFile> create(const std::string& path) override;
  std::optional<FileStatus> status(const std::string& path) override;
  bool is_link(const std::string& /*path*/) override { return false; }
  std::vector<std::string> list(const std::string& folder) override;
  void rename(const std::string& from, const std::string& to) override;
  void link(const std::string& from, const std::string& to) override;
  /// Always true, since the store does not tell.
  bool remove(const std::string& path) override;
  void make_folder(const std::string& /*path*/) override {}
  void remove_folder_if_empty(const std::string& /*path*/) override {}
  void sync_folder(const std::string& /*path*/) override {}
  std::unique_ptr<FileLock> try_lock(const std::string& path) override;

 private:
  std::optional<ObjectInfo> find(const std::string& path);

  ObjectStore* store_;
  std::string folder_;
  std::map<std::string, std::vector<ObjectInfo>> listings_;
  /// Those that keep ranges, are in use or were opened last.
  std::map<std::string, std::shared_ptr<ObjectReader>> readers_;
};

/// What to use for several looks at one folder: `files` itself, which must outlive the result,
/// unless the folder is in an object store.
std::shared_ptr<FileSystem> listed(FileSystem& files, const std::string& folder);

/// Runs `work` on `listed` files. If it fails because the folder changed meanwhile, it runs again.
void with_listing(FileSystem& files, const std::string& folder,
                  const std::function<void(const std::shared_ptr<FileSystem>&)>& work);

}  // namespace shardkit::io
