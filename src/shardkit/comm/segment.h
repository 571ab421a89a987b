#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "shardkit/base/channel.h"

namespace shardkit::comm {

/// Zeroed memory that the ranks of one host share. It has no name in any file system, so it ends
/// with the last mapping, however the processes end. The file can be mapped while this lives.
class Segment {
 public:
  explicit Segment(size_t bytes);
  /// Opens another process's segment, given its `address()`.
  Segment(const std::string& address, size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  /// Rank 0 makes one and the others open it. Every rank must call it.
  static std::unique_ptr<Segment> share(Channel& channel, std::string_view operation, size_t bytes);

  [[nodiscard]] std::string address() const;
  [[nodiscard]] int descriptor() const { return fd_; }

  // The mappings last as long as the pointers.
  [[nodiscard]] std::shared_ptr<std::byte> map() const;
  /// A view that follows the shared memory, but in which a write makes a private page.
  [[nodiscard]] std::shared_ptr<std::byte> map_copy_on_write() const;

 private:
  [[nodiscard]] std::shared_ptr<std::byte> map_with(int flags) const;

  int fd_;
  size_t bytes_;
};

/// Finds and drops the private pages of copy-on-write views, which then follow the shared memory
/// again.
class PrivatePages {
 public:
  PrivatePages();
  PrivatePages(const PrivatePages&) = delete;
  PrivatePages& operator=(const PrivatePages&) = delete;
  ~PrivatePages();

  /// The page faults that this process has taken, or 0 if the kernel does not count them.
  [[nodiscard]] static int64_t faults();

  /// `view` must start on a page, and had no private pages when `faults` gave `faults_before`.
  void drop(std::byte* view, size_t bytes, int64_t faults_before) const;

 private:
  [[nodiscard]] bool may_exist(const std::byte* view, size_t bytes) const;

  int pagemap_;
};

size_t page_size();

}  // namespace shardkit::comm
