#pragma once

#include <cstddef>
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

  /// The mapping lasts as long as the pointer.
  [[nodiscard]] std::shared_ptr<std::byte> map() const;

 private:
  int fd_;
  size_t bytes_;
};

}  // namespace shardkit::comm
