#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkit/io/file_system.h"

namespace shardkit::io {

struct ObjectInfo {
  std::string name;        ///< Within its folder.
  bool is_folder = false;  ///< The name leads to other objects.
  int64_t size = 0;
  std::string tag;              ///< The ETag, which changes with the contents.
  std::chrono::seconds age{0};  ///< By the store's own clock. Only listings have it.
};

/// A read that is under way. Destroying it cancels the read, and returns once that has ended.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual void wait() = 0;
};

/// Objects, named by their URLs. One appears whole or not at all, is durable once its write has
/// returned, and shows in every later request. A write that throws may still take effect, later
/// too. Errors are as in file_system.h. It may be used from several threads.
///
/// Every call ends by itself, and calls `WhileWaiting::call` meanwhile.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  virtual std::optional<ObjectInfo> head(const std::string& url) = 0;
  /// Sorted by name. With `all` false it may stop after the first.
  virtual std::vector<ObjectInfo> list(const std::string& folder, bool all) = 0;
  /// It fails if the object no longer has this tag.
  virtual std::unique_ptr<Transfer> start_read(const std::string& url, const std::string& tag,
                                               int64_t offset, MutableBytes target) = 0;

  virtual void put(const std::string& url, Bytes contents) = 0;
  /// Writes if the object has this tag or, for an empty one, does not exist. False may also mean
  /// that the write took effect, lost its answer, and failed the condition when it was repeated.
  virtual bool put_if(const std::string& url, Bytes contents, const std::string& tag) = 0;
  /// For contents of any size, which may be unknown. The object appears at `sync_and_close`.
  virtual std::unique_ptr<WritableFile> start_upload(const std::string& url,
                                                     std::optional<int64_t> size) = 0;
  /// On the server, within one bucket.
  virtual void copy(const std::string& from, const std::string& to) = 0;

  /// In any order. Missing ones are passed over.
  virtual void remove(std::span<const std::string> urls) = 0;
  /// Discards the parts of unfinished uploads whose URLs begin so.
  virtual void abort_uploads(const std::string& prefix) = 0;
};

/// The bucket of an s3:// URL, as the environment now configures it. It lasts as long as the
/// process. Throws if this build has no client, or the URL is malformed.
ObjectStore& s3_bucket(const std::string& url);

}  // namespace shardkit::io
