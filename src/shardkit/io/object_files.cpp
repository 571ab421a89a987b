#include "shardkit/io/object_files.h"

#include <algorithm>
#include <tuple>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/io/object_reader.h"

namespace shardkit::io {
namespace {

/// An upload in parts takes three requests or more, so a small object waits to be sent in one.
class WritableObject final : public WritableFile {
 public:
  WritableObject(ObjectStore& store, std::string url) : store_(&store), url_(std::move(url)) {}

  void expect_size(int64_t size) override { size_ = size; }

  void append_gathered(std::span<const Bytes> buffers) override {
    constexpr int64_t kSmallBytes = int64_t{8} << 20;
    int64_t size = std::ssize(small_);
    for (const Bytes& buffer : buffers) size += std::ssize(buffer);
    if (!upload_ && size_.value_or(size) > kSmallBytes) {
      upload_ = store_->start_upload(url_, size_);
      upload_->append(small_);
      small_ = {};
    }
    if (upload_) return upload_->append_gathered(buffers);
    for (const Bytes& buffer : buffers) small_.insert(small_.end(), buffer.begin(), buffer.end());
  }

  void sync_and_close() override {
    upload_ ? upload_->sync_and_close() : store_->put(url_, small_);
  }

 private:
  ObjectStore* store_;
  std::string url_;
  std::optional<int64_t> size_;
  std::vector<std::byte> small_;
  std::unique_ptr<WritableFile> upload_;
};

std::string without_final_slashes(std::string path) {
  return path.erase(path.find_last_not_of('/') + 1);
}

}  // namespace

ObjectFiles::ObjectFiles(ObjectStore& store, std::string folder)
    : store_(&store), folder_(without_final_slashes(std::move(folder))) {}

const std::vector<ObjectInfo>& ObjectFiles::objects(const std::string& folder) {
  const std::string name = without_final_slashes(folder);
  const auto known = listings_.find(name);
  if (known != listings_.end()) return known->second;
  return listings_.emplace(name, store_->list(name, /*all=*/true)).first->second;
}

bool ObjectFiles::is_stale() {
  const auto identity = [](const ObjectInfo& object) { return std::tie(object.name, object.tag); };
  return std::ranges::any_of(listings_, [&](const auto& listing) {
    return !std::ranges::equal(listing.second, store_->list(listing.first, /*all=*/true), {},
                               identity, identity);
  });
}

std::optional<ObjectInfo> ObjectFiles::find(const std::string& given) {
  const std::string path = without_final_slashes(given);
  const std::string parent = parent_path(path);
  if (parent == folder_ || listings_.contains(parent)) {
    const std::vector<ObjectInfo>& all = objects(parent);
    const std::string name = path.substr(path.rfind('/') + 1);
    const auto found = std::ranges::lower_bound(all, name, {}, &ObjectInfo::name);
    return found != all.end() && found->name == name ? std::optional(*found) : std::nullopt;
  }
  if (path == folder_ && !objects(path).empty()) return ObjectInfo{.is_folder = true};
  if (std::optional<ObjectInfo> object = store_->head(path)) return object;
  if (path == folder_ || store_->list(path, /*all=*/false).empty()) return std::nullopt;
  return ObjectInfo{.is_folder = true};
}

std::optional<FileStatus> ObjectFiles::status(const std::string& path) {
  const std::optional<ObjectInfo> object = find(path);
  if (!object) return std::nullopt;
  return FileStatus{object->is_folder, object->size, checksum(object->tag)};
}

std::unique_ptr<ReadableFile> ObjectFiles::open(const std::string& path) {
  std::erase_if(readers_, [&](const auto& entry) {
    return entry.first != path && entry.second.use_count() == 1 && !entry.second->keeps_any();
  });
  if (!readers_.contains(path)) {
    const std::optional<ObjectInfo> object = find(path);
    if (!object || object->is_folder)
      fail("cannot open ", quote(path), object ? ": it is a folder" : ": there is no such object");
    readers_[path] = std::make_shared<ObjectReader>(
        path, object->size,
        [store = store_, path, tag = object->tag](int64_t offset, MutableBytes target) {
          return store->start_read(path, tag, offset, target);
        });
  }
  return as_file(readers_[path]);
}

std::vector<std::string> ObjectFiles::list(const std::string& folder) {
  std::vector<std::string> names;
  for (const ObjectInfo& object : objects(folder)) names.push_back(object.name);
  return names;
}

std::unique_ptr<WritableFile> ObjectFiles::create(const std::string& path) {
  listings_.clear();
  readers_.erase(path);
  return std::make_unique<WritableObject>(*store_, path);
}

void ObjectFiles::link(const std::string& from, const std::string& to) {
  listings_.clear();
  readers_.erase(to);
  store_->copy(from, to);
}

void ObjectFiles::rename(const std::string& from, const std::string& to) {
  link(from, to);
  remove(from);
}

bool ObjectFiles::remove(const std::string& path) {
  listings_.clear();
  readers_.erase(path);
  store_->remove({&path, 1});
  return true;
}

std::unique_ptr<FileLock> ObjectFiles::try_lock(const std::string& path) {
  fail_inconclusive("cannot lock ", quote(path), ": an object store has no locks");
}

std::shared_ptr<FileSystem> listed(FileSystem& files, const std::string& folder) {
  if (ObjectStore* store = files.object_store(folder))
    return std::make_shared<ObjectFiles>(*store, folder);
  return {std::shared_ptr<void>(), &files};
}

void with_listing(FileSystem& files, const std::string& folder,
                  const std::function<void(const std::shared_ptr<FileSystem>&)>& work) {
  constexpr int kAttempts = 4;
  for (int attempt = 1;; ++attempt) {
    const std::shared_ptr<FileSystem> view = listed(files, folder);
    try {
      return work(view);
    } catch (const Error&) {
      auto* objects = files.object_store(folder) ? static_cast<ObjectFiles*>(view.get()) : nullptr;
      if (attempt == kAttempts || objects == nullptr || !objects->is_stale()) throw;
    }
  }
}

}  // namespace shardkit::io
