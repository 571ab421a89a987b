#include "memory_file_system.h"

#include <algorithm>
#include <cstring>

#include "shardkit/base/fail.h"

namespace shardkit::test {

class MemoryFileSystem::Reader final : public io::ReadableFile {
 public:
  Reader(MemoryFileSystem& files, std::string path, std::shared_ptr<Node> node)
      : files_(&files),
        path_(std::move(path)),
        node_(std::move(node)),
        size_(std::ssize(node_->bytes)) {}

  [[nodiscard]] int64_t size() const override { return size_; }

  void read_scattered(int64_t offset, std::span<const io::MutableBytes> buffers) const override {
    files_->operate("read", path_, [&] {
      if (files_->locks_are_mandatory && node_->locked) fail(quote(path_), ": Permission denied");
      for (const io::MutableBytes& buffer : buffers) {
        if (offset + buffer.size() > node_->bytes.size()) fail(quote(path_), " ends early");
        if (!buffer.empty()) std::memcpy(buffer.data(), &node_->bytes[offset], buffer.size());
        offset += std::ssize(buffer);
        files_->bytes_read += std::ssize(buffer);
      }
    });
  }

 private:
  MemoryFileSystem* files_;
  std::string path_;
  std::shared_ptr<Node> node_;
  int64_t size_;
};

class MemoryFileSystem::Writer final : public io::WritableFile {
 public:
  Writer(MemoryFileSystem& files, std::string path, std::shared_ptr<Node> node)
      : files_(&files), path_(std::move(path)), node_(std::move(node)) {}

  void append_gathered(std::span<const io::Bytes> buffers) override {
    files_->operate("write", path_, [&] {
      if (files_->locks_are_mandatory && node_->locked) fail(quote(path_), ": Permission denied");
      for (const io::Bytes& buffer : buffers) {
        node_->bytes.append(reinterpret_cast<const char*>(buffer.data()), buffer.size());
      }
    });
  }

  void sync_and_close() override {
    files_->operate("sync", path_, [&] {
      node_->synced = true;
      if (!files_->shows_open_files) files_->record({"", path_, node_});
    });
  }

 private:
  MemoryFileSystem* files_;
  std::string path_;
  std::shared_ptr<Node> node_;
};

class MemoryFileSystem::Lock final : public io::FileLock {
 public:
  /// `node` is null if there was no such file.
  Lock(MemoryFileSystem& files, std::string path, std::shared_ptr<Node> node)
      : files_(&files), path_(std::move(path)), node_(std::move(node)) {}
  ~Lock() override {
    if (node_) node_->locked = false;
  }

  void write_and_sync(io::Bytes contents) override {
    files_->operate("write", path_, [&] {
      if (!node_) fail(quote(path_), ": No such file or directory");
      node_->bytes.append(reinterpret_cast<const char*>(contents.data()), contents.size());
      node_->synced = false;
    });
    files_->operate("sync", path_, [&] { node_->synced = true; });
  }

 private:
  MemoryFileSystem* files_;
  std::string path_;
  std::shared_ptr<Node> node_;
};

MemoryFileSystem::MemoryFileSystem() {
  names_["/"] = std::make_shared<Node>(true);
  durable_names_ = names_;
}

void MemoryFileSystem::Change::apply(Names& names) const {
  names.erase(removed);
  if (!added.empty()) names[added] = node;
}

void MemoryFileSystem::operate(std::string_view operation, const std::string& path,
                               const std::function<void()>& effect) {
  if (before) before(operation, path);
  {
    const std::lock_guard lock(mutex_);
    effect();
  }
  if (after) after(operation, path);
}

void MemoryFileSystem::record(const Change& change) {
  change.apply(names_);
  unsynced_.push_back(change);
}

std::shared_ptr<MemoryFileSystem::Node> MemoryFileSystem::existing(const std::string& path) const {
  if (!names_.contains(path)) fail(quote(path), ": No such file or directory");
  return names_.at(path);
}

std::vector<std::string> MemoryFileSystem::children(const std::string& folder) const {
  std::vector<std::string> names;
  for (const auto& [path, node] : names_) {
    if (path != "/" && io::parent_path(path) == folder) {
      names.push_back(path.substr(path.rfind('/') + 1));
    }
  }
  return names;
}

std::unique_ptr<MemoryFileSystem> MemoryFileSystem::after_power_loss(uint64_t survivors) const {
  const std::lock_guard lock(mutex_);
  Names names = durable_names_;
  for (size_t i = 0; i < unsynced_.size(); ++i) {
    if ((survivors >> (i % 64)) % 2 == 1) unsynced_[i].apply(names);
  }
  auto files = std::make_unique<MemoryFileSystem>();
  for (const auto& [path, node] : names) {
    if (!files->names_.contains(io::parent_path(path))) continue;
    const size_t size = node->bytes.size() / (node->synced ? 1 : 2);
    files->names_[path] =
        std::make_shared<Node>(node->is_folder, true, node->bytes.substr(0, size));
  }
  files->durable_names_ = files->names_;
  return files;
}

size_t MemoryFileSystem::unsynced_changes() const {
  const std::lock_guard lock(mutex_);
  return unsynced_.size();
}

std::string& MemoryFileSystem::contents(const std::string& path) {
  return existing(path)->bytes;
}

std::unique_ptr<io::ReadableFile> MemoryFileSystem::open(const std::string& path) {
  std::unique_ptr<io::ReadableFile> file;
  operate("open", path, [&] { file = std::make_unique<Reader>(*this, path, existing(path)); });
  return file;
}

std::unique_ptr<io::WritableFile> MemoryFileSystem::create(const std::string& path) {
  auto node = std::make_shared<Node>();
  operate("create", path, [&] {
    if (!existing(io::parent_path(path))->is_folder || names_.contains(path)) {
      fail(quote(path), ": File exists");
    }
    if (shows_open_files) record({"", path, node});
  });
  return std::make_unique<Writer>(*this, path, node);
}

std::optional<io::FileStatus> MemoryFileSystem::status(const std::string& path) {
  std::optional<io::FileStatus> status;
  operate("status", path, [&] {
    if (!names_.contains(path)) return;
    const Node& node = *names_[path];
    status = {node.is_folder, std::ssize(node.bytes), std::hash<std::string>()(node.bytes)};
  });
  return status;
}

std::vector<std::string> MemoryFileSystem::list(const std::string& folder) {
  std::vector<std::string> names;
  operate("list", folder, [&] { names = children(folder); });
  return names;
}

void MemoryFileSystem::rename(const std::string& from, const std::string& to) {
  operate("rename", from, [&] { record({from, to, existing(from)}); });
}

void MemoryFileSystem::link(const std::string& from, const std::string& to) {
  operate("link", from, [&] { record({.added = to, .node = existing(from)}); });
}

bool MemoryFileSystem::remove(const std::string& path) {
  bool existed = false;
  operate("remove", path, [&] {
    existed = names_.contains(path);
    if (existed) record({.removed = path});
  });
  return existed;
}

void MemoryFileSystem::make_folder(const std::string& path) {
  operate("make_folder", path, [&] {
    if (existing(io::parent_path(path))->is_folder && !names_.contains(path)) {
      record({"", path, std::make_shared<Node>(true)});
    }
  });
}

void MemoryFileSystem::remove_folder_if_empty(const std::string& path) {
  operate("remove_folder", path, [&] {
    if (names_.contains(path) && children(path).empty()) record({.removed = path});
  });
}

void MemoryFileSystem::sync_folder(const std::string& path) {
  operate("sync_folder", path, [&] {
    if (!existing(path)->is_folder) fail(quote(path), ": Not a directory");
    const auto is_here = [&](const Change& change) {
      return io::parent_path(change.added.empty() ? change.removed : change.added) == path;
    };
    for (const Change& change : unsynced_) {
      if (is_here(change)) change.apply(durable_names_);
    }
    std::erase_if(unsynced_, is_here);
  });
}

std::unique_ptr<io::FileLock> MemoryFileSystem::try_lock(const std::string& path) {
  std::unique_ptr<io::FileLock> lock;
  operate("lock", path, [&] {
    const std::shared_ptr<Node> node = names_.contains(path) ? names_[path] : nullptr;
    if (!has_locks || !node || !node->locked.exchange(true)) {
      lock = std::make_unique<Lock>(*this, path, node);
    }
  });
  return lock;
}

}  // namespace shardkit::test
