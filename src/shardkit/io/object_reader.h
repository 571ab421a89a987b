#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "shardkit/io/object_store.h"

namespace shardkit::io {

/// Serves many small reads of one object from few large requests. Thread-safe.
///
/// Ranges that were announced with `keep` are fetched at once, in parallel, and stay in memory. Any
/// other read joins a run of ascending reads, which fetches ahead as far as it has come.
class ObjectReader {
 public:
  using StartRead = std::function<std::unique_ptr<Transfer>(int64_t offset, MutableBytes target)>;

  ObjectReader(std::string name, int64_t size, StartRead start_read)
      : name_(std::move(name)), size_(size), start_read_(std::move(start_read)) {}

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] bool keeps_any() const;

  void keep(std::vector<ByteRange> ranges);
  /// Shows `look` the range, in one or more parts.
  void visit(ByteRange range, const std::function<void(Bytes)>& look);

 private:
  struct Extent {
    ByteRange range;
    std::shared_ptr<std::byte> memory;
    std::unique_ptr<Transfer> transfer;  ///< Null once it has arrived.
  };

  struct Run {
    int64_t begin = 0;
    int64_t requested = 0;  ///< The end of the last extent.
    std::deque<Extent> extents;
  };

  /// Starts the requests for a range, whose bytes go to `memory`.
  std::vector<Extent> fetch(ByteRange range, const std::shared_ptr<std::byte>& memory);
  Extent* find_kept(int64_t offset);
  Extent& read_ahead(ByteRange range);

  std::string name_;
  int64_t size_;
  StartRead start_read_;

  mutable std::mutex mutex_;        ///< Guards the rest.
  std::map<int64_t, Extent> kept_;  ///< By their ends. They do not overlap.
  std::list<Run> runs_;             ///< The most recently used comes first.
};

std::unique_ptr<ReadableFile> as_file(std::shared_ptr<ObjectReader> reader);

}  // namespace shardkit::io
