#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "shardkit/comm/collectives.h"
#include "shardkit/comm/gather_bucket.h"
#include "shardkit/comm/transport.h"

namespace shardkit::comm {

/// Takes gradients to their shards over collectives, in stages:
///
///  1. They wait in a bucket until it is full.
///  2. It is reduce-scattered within the replica.
///  3. On a hybrid mesh, the sum is all-reduced across the replicas.
///  4. For offloaded shards, it is copied to the host.
///
/// Each full bucket moves the earlier ones on by a stage, so a stage overlaps a bucket's backward.
class Reducer {
 public:
  /// What a reduction needs of its exchange.
  struct Context {
    GatherBucket::Specs specs;
    std::shared_ptr<tensor::Pool> pool;
  };

  Reducer(Position position, at::Device device, ShardCollectives& within_replica,
          Collectives& across_replicas)
      : position_(position), device_(device), within_(within_replica), across_(across_replicas) {}

  void add(const Context& context, Reduction reduction);
  void send_if_full();
  void wait_for_reductions();
  void forget_targets();

 private:
  struct Entry {
    Context context;
    Reduction::Item item;
    double scale = 1;
    size_t set = 0;      ///< Set 0 is the shared buffer.
    int64_t offset = 0;  ///< In elements, within a row.
    int64_t numel = 0;   ///< Of this rank's shard.

    /// `target` is contiguous, and lies where the sums do.
    void add_up(const Addends& sums, const at::Tensor& target, bool accumulate) const;
    [[nodiscard]] const tensor::Split& split() const { return (*context.specs)[item.param].split; }
  };

  struct Bucket {
    at::ScalarType dtype = at::kFloat;
    bool across_replicas = true;
    std::vector<Entry> entries;
    ShardCollectives::WaitForSums wait;  ///< For the stage that it is in.
  };

  void send_filling();
  void scatter(Bucket& bucket);
  [[nodiscard]] at::Tensor rows_for(Entry& entry, at::ScalarType dtype) const;
  void advance();
  void start_all_reduce(const Bucket& bucket, const std::vector<Addends>& sums);
  void finish(const Bucket& bucket, const std::vector<Addends>& sums);

  Position position_;
  at::Device device_;
  ShardCollectives& within_;
  Collectives& across_;
  int64_t filling_bytes_ = 0;
  bool advanced_ = false;
  std::deque<Bucket> filling_;
  std::deque<Bucket> scattering_;
  std::deque<Bucket> all_reducing_;
  std::deque<Bucket> copying_to_host_;
};

}  // namespace shardkit::comm
