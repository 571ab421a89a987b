#include "memory_store.h"

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"

namespace shardkit::test {
namespace {

/// It reads when it is waited for, as late as a real one might.
class LateRead final : public io::Transfer {
 public:
  explicit LateRead(std::function<void()> read) : read_(std::move(read)) {}
  void wait() override { read_(); }

 private:
  std::function<void()> read_;
};

class MemoryUpload final : public io::WritableFile {
 public:
  MemoryUpload(io::ObjectStore& store, std::string url) : store_(store), url_(std::move(url)) {}

  void append_gathered(std::span<const io::Bytes> buffers) override {
    for (const io::Bytes& buffer : buffers)
      bytes_.insert(bytes_.end(), buffer.begin(), buffer.end());
  }
  void sync_and_close() override { store_.put(url_, bytes_); }

 private:
  io::ObjectStore& store_;
  std::string url_;
  std::vector<std::byte> bytes_;
};

}  // namespace

void MemoryStore::request(std::string_view operation, const std::string& url,
                          const std::function<void()>& effect) {
  if (before) before(operation, url);
  {
    const std::scoped_lock lock(mutex_);
    effect();
  }
  if (after) after(operation, url);
}

void MemoryStore::write(const std::string& url, io::Bytes contents) {
  std::string bytes(reinterpret_cast<const char*>(contents.data()), contents.size());
  std::string tag = to_hex(checksum(bytes));
  objects_[url] = {std::move(bytes), std::move(tag), now};
}

std::vector<std::string> MemoryStore::urls() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> found;
  for (const auto& [url, object] : objects_) found.push_back(url);
  return found;
}

std::optional<io::ObjectInfo> MemoryStore::head(const std::string& url) {
  std::optional<io::ObjectInfo> info;
  request("head", url, [&] {
    if (const auto found = objects_.find(url); found != objects_.end())
      info = {.size = std::ssize(found->second.bytes), .tag = found->second.tag};
  });
  return info;
}

std::vector<io::ObjectInfo> MemoryStore::list(const std::string& folder, bool /*all*/) {
  std::map<std::string, io::ObjectInfo> by_name;
  request("list", folder, [&] {
    for (const auto& [url, object] : objects_) {
      if (!url.starts_with(folder + "/")) continue;
      const std::string rest = url.substr(folder.size() + 1);
      const std::string name = rest.substr(0, rest.find('/'));
      by_name[name] = {name, name != rest, std::ssize(object.bytes), object.tag,
                       now - object.written};
    }
  });
  std::vector<io::ObjectInfo> listing;
  for (const auto& [name, info] : by_name) listing.push_back(info);
  return listing;
}

std::unique_ptr<io::Transfer> MemoryStore::start_read(const std::string& url,
                                                      const std::string& tag, int64_t offset,
                                                      io::MutableBytes target) {
  bytes_read += std::ssize(target);
  ++reads;
  return std::make_unique<LateRead>([=, this] {
    request("get", url, [&] {
      if (!objects_.contains(url)) fail(url, ": there is no such object");
      if (objects_[url].tag != tag) fail_inconclusive(url, " was replaced");
      if (objects_[url].bytes.copy(reinterpret_cast<char*>(target.data()), target.size(), offset) !=
          target.size()) {
        throw std::logic_error("a range goes beyond its object");
      }
    });
  });
}

void MemoryStore::put(const std::string& url, io::Bytes contents) {
  request("put", url, [&] { write(url, contents); });
}

bool MemoryStore::put_if(const std::string& url, io::Bytes contents, const std::string& tag) {
  bool holds = true;
  for (int attempt = 0; holds && attempt < (repeats_puts ? 2 : 1); ++attempt) {
    request("put_if", url, [&] {
      const auto found = objects_.find(url);
      holds = !heeds_conditions || (found == objects_.end() ? tag.empty() || matches_missing_objects
                                                            : found->second.tag == tag);
      if (holds) write(url, contents);
    });
  }
  return holds;
}

std::unique_ptr<io::WritableFile> MemoryStore::start_upload(const std::string& url,
                                                            std::optional<int64_t> /*size*/) {
  return std::make_unique<MemoryUpload>(*this, url);
}

void MemoryStore::copy(const std::string& from, const std::string& to) {
  request("copy", from, [&] {
    if (!objects_.contains(from)) fail(from, ": there is no such object");
    write(to, io::as_bytes(objects_[from].bytes));
  });
}

void MemoryStore::remove(std::span<const std::string> urls) {
  for (const std::string& url : urls) request("delete", url, [&] { objects_.erase(url); });
}

}  // namespace shardkit::test
