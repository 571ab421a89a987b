#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "shardkit/io/routed_files.h"

namespace shardkit::test {

/// An object store that lets a test step in at any request.
class MemoryStore final : public io::ObjectStore {
 public:
  /// It may throw, or use the store itself.
  using Hook = std::function<void(std::string_view operation, const std::string& url)>;

  Hook before;  ///< If it throws, the request has no effect.
  Hook after;   ///< If it throws, the request has taken effect all the same.
  bool heeds_conditions = true;
  bool matches_missing_objects = false;  ///< As MinIO did until 2025.
  bool repeats_puts = false;             ///< As a client does when an answer is lost.
  std::chrono::seconds now{0};
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> reads = 0;
  /// All of its paths are in this store.
  io::RoutedFiles files{io::posix_file_system(), [this](const std::string&) { return this; }};

  [[nodiscard]] std::vector<std::string> urls() const;

  std::optional<io::ObjectInfo> head(const std::string& url) override;
  std::vector<io::ObjectInfo> list(const std::string& folder, bool all) override;
  std::unique_ptr<io::Transfer> start_read(const std::string& url, const std::string& tag,
                                           int64_t offset, io::MutableBytes target) override;
  void put(const std::string& url, io::Bytes contents) override;
  bool put_if(const std::string& url, io::Bytes contents, const std::string& tag) override;
  std::unique_ptr<io::WritableFile> start_upload(const std::string& url,
                                                 std::optional<int64_t> size) override;
  void copy(const std::string& from, const std::string& to) override;
  void remove(std::span<const std::string> urls) override;
  void abort_uploads(const std::string& /*prefix*/) override {}

 private:
  struct Object {
    std::string bytes;
    std::string tag;
    std::chrono::seconds written{0};
  };

  void request(std::string_view operation, const std::string& url,
               const std::function<void()>& effect);
  void write(const std::string& url, io::Bytes contents);

  mutable std::mutex mutex_;
  std::map<std::string, Object> objects_;
};

}  // namespace shardkit::test
