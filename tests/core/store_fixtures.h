#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "shardkit/store/save.h"
#include "thread_channel.h"

namespace shardkit::test {

/// What `work` throws, or "".
std::string thrown_by(const std::function<void()>& work);

/// Runs `body` on `size` ranks, expects the same outcome on all, and returns the error or "".
std::string shared_error(int size, const std::function<void(Channel&)>& body);

/// A box of the tensor whose bytes depend only on `seed` and their position in the whole. It is
/// computed element by element, and shares no code with the reads that it is compared with.
std::vector<std::byte> pattern_bytes(uint64_t seed, DType dtype, const layout::Shape& shape,
                                     const layout::Box& box);

/// A rank's snapshot, with a mapping at its root, and the memory that it points to.
struct RankState {
  store::Snapshot snapshot{.tree = format::Dict()};
  std::deque<std::vector<std::byte>> memory;

  /// A leaf for a pattern tensor of which this rank holds `boxes`.
  format::Value tensor(uint64_t seed, DType dtype, const layout::Shape& shape,
                       const std::vector<layout::Box>& boxes);
  /// A float32 leaf that every rank holds whole.
  format::Value whole(uint64_t seed, const layout::Shape& shape);
  /// A float32 leaf whose rows are chunked over the channel's ranks.
  format::Value rows(uint64_t seed, const layout::Shape& shape, const Channel& channel);

  void set(format::Value key, format::Value value);
};

/// Reads as a load does: no rank writes a target until all have passed `check`.
void read_together(store::Source& source, std::span<const store::ReadRequest> requests,
                   Channel& channel);

std::vector<std::byte> read_box(store::Source& source, size_t tensor, const layout::Box& box);
/// Whether all of a tensor equals the pattern of `seed`.
bool holds_pattern(store::Source& source, size_t tensor, uint64_t seed);

/// Saves a small state in which everything depends on `version`.
store::SaveResult save_version(const std::string& path, int version, Channel& channel,
                               const store::SaveOptions& options);
/// The version at `path`. Throws unless it verifies and every value is that version's.
int load_version(const std::string& path, io::FileSystem& files);

/// An empty folder on the real disk, deleted with the object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace shardkit::test
