#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shardkit/comm/collectives.h"
#include "shardkit/comm/transport.h"
#include "shardkit/tensor/tripwire.h"

namespace shardkit::comm {

/// On CPUs: whether a parameter is exchanged in its own memory. Below this size, a copy through a
/// buffer that many parameters share costs less than a message of its own.
bool needs_no_packing(const tensor::Split& split, at::ScalarType dtype);

/// The gathers of one or more units, as one exchange. A large parameter is gathered straight into
/// the memory that modules will compute with. On an accelerator, where each such is a collective,
/// that is only one which is most of its unit; one launch unpacks all the others.
class GatherBucket {
 public:
  using Specs = std::shared_ptr<const std::vector<ParamSpec>>;

  /// The shards are read on `stream`, which must have followed their last change. The shared buffer
  /// is that stream's own, so it need not wait for compute in between.
  GatherBucket(Position position, at::Device device, std::shared_ptr<tensor::Pool> pool,
               tensor::SideStream stream)
      : position_(position), device_(device), pool_(std::move(pool)), stream_(stream) {}
  GatherBucket(const GatherBucket&) = delete;
  GatherBucket& operator=(const GatherBucket&) = delete;
  ~GatherBucket();

  /// Returns the unit's number in the bucket.
  size_t add(Specs specs, std::vector<at::Tensor> shards);

  /// Returns when the shards will have been read.
  tensor::Mark start(ShardCollectives& replica);

  /// For `ExchangeSpec::keep_across`: once the gather has arrived, its result is cut into `count`
  /// slices, and `slices` gets the one that this rank keeps for backward.
  void keep_slices(int count, std::shared_ptr<RowSets> slices);
  /// Starts from what a bucket with the same unit kept.
  void start_from_slices(ShardCollectives& neighbours, int count, const RowSets& slices);

  void wait();
  /// Waits, and returns the memory of the unit's unsharded parameters. Once for each unit.
  std::vector<at::DataPtr> take(size_t unit);

 private:
  struct Place {
    size_t set = 0;        ///< Set 0 is the shared buffer.
    int64_t offset = 0;    ///< In bytes, within a row.
    int64_t unpacked = 0;  ///< From set 0, in bytes, within the unit's one block of memory.
  };

  struct Member {
    Specs specs;
    std::vector<at::Tensor> shards;
    std::vector<Place> places;
    int64_t unpacked_bytes = 0;
    at::Tensor block;
  };

  void allocate(size_t first_set, size_t end_set);
  void free_shared_buffer();
  void copy_in();
  void unpack_on_device();
  [[nodiscard]] std::byte* bytes_of(size_t set) const {
    return static_cast<std::byte*>(sets_[set].mutable_data_ptr());
  }
  /// One parameter's part of all rows, in its own dtype.
  [[nodiscard]] at::Tensor rows_of(const ParamSpec& spec, Place place) const;
  /// The same as bytes, for one that is compressed.
  [[nodiscard]] at::Tensor wire_of(const ParamSpec& spec, Place place) const;
  /// From set 0 into its unit's block.
  void unpack(const ParamSpec& spec, Place place, const at::Tensor& block) const;

  Position position_;
  at::Device device_;
  std::shared_ptr<tensor::Pool> pool_;
  tensor::SideStream stream_;
  std::vector<Member> members_;
  std::vector<int64_t> row_bytes_ = {0};  ///< Of each set.
  RowSets sets_;
  ShardCollectives::Wait wait_;
  tensor::Mark copied_;
  std::optional<tensor::Reading> reading_;  ///< A write to a shard within the pass waits for it.
};

}  // namespace shardkit::comm
