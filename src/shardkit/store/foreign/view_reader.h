#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "shardkit/io/file_system.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::store::foreign {

/// A run of bytes in a data file.
struct Storage {
  size_t file = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  std::optional<uint32_t> crc;

  auto operator<=>(const Storage&) const = default;
};

/// Where a box's elements are. All of them lie inside the storage.
struct View {
  Storage storage;
  int64_t first = 0;  ///< In elements, like the strides.
  layout::Shape strides;
};

/// Reads views of any strides, in bounded memory. A CRC covers a whole storage, so the first read
/// from one passes over all of it.
class ViewReader {
 public:
  /// Copies the elements that `stored`, which `view` holds, shares with `wanted`, which `target`
  /// holds row-major.
  void read(const io::ReadableFile& file, const View& view, int64_t element_size,
            const layout::Box& stored, const layout::Box& wanted, std::byte* target);

  /// Reads a storage and checks its CRC, unless that has been done. `progress` is told the share
  /// that is done, from 0 to 1.
  void verify(const io::ReadableFile& file, const Storage& storage,
              const std::function<void(double)>& progress);

 private:
  /// A block of elements to copy. Positions and strides are in bytes.
  struct Block {
    int64_t from = 0;
    std::byte* to = nullptr;
    int64_t run = 0;  ///< The bytes that are contiguous on both sides, at each index of `axes`.
    struct Axis {
      int64_t size = 0;
      int64_t from_stride = 0;
      int64_t to_stride = 0;
    };
    std::vector<Axis> axes;
  };

  void copy(const io::ReadableFile& file, Block& block);
  void scan(const io::ReadableFile& file, const Storage& storage, const Block* keep,
            const std::function<void(double)>& progress);
  std::byte* scratch(int64_t size);

  std::set<Storage> verified_;
  std::vector<std::byte> scratch_;
};

}  // namespace shardkit::store::foreign
