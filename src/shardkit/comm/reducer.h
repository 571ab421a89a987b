#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "shardkit/comm/collectives.h"
#include "shardkit/comm/gather_bucket.h"
#include "shardkit/comm/transport.h"

namespace shardkit::comm {

/// Takes gradients to their shards over collectives. They wait in a bucket until it is full. That
/// is reduce-scattered within the replica, and on a hybrid mesh the sum is all-reduced across
/// replicas.
///
/// Each full bucket moves the earlier ones on by a stage, so a stage overlaps a bucket's backward.
class Reducer {
 public:
  /// What a reduction needs of its exchange.
  struct Context {
    GatherBucket::Specs specs;
    std::shared_ptr<tensor::Pool> pool;
    at::Device home = at::kCPU;
  };

  struct Links {
    Position position;
    at::Device device;
    ShardCollectives& within_replica;
    Collectives& across_replicas;
  };

  explicit Reducer(const Links& links) : links_(links) {}
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  virtual ~Reducer() = default;

  void add(const Context& context, Reduction reduction);
  /// A bucket is full if another reduction like the last would not fit. Bytes are those of the
  /// unsharded parameters.
  void send_if_full(int64_t bucket_bytes);
  void wait_for_reductions();
  void forget_targets();

 protected:
  struct Entry {
    Context context;
    Reduction::Item item;
    size_t set = 0;      ///< Set 0 is the shared buffer.
    int64_t offset = 0;  ///< In elements, within a row.
    int64_t numel = 0;   ///< Of this rank's shard.

    [[nodiscard]] const tensor::Split& split() const { return (*context.specs)[item.param].split; }
  };

  /// What a bucket's gradients have in common.
  struct Kind {
    at::ScalarType reduce_dtype = at::kFloat;
    at::ScalarType dtype = at::kFloat;
    at::Device home = at::kCPU;
    double scale = 1;
    bool across_replicas = true;
    bool int8 = false;

    bool operator==(const Kind&) const = default;
  };

  struct Bucket {
    Kind kind;
    std::vector<Entry> entries;
  };

  /// If it runs out of memory, it has sent nothing and left the bucket in place.
  virtual void send(Bucket& bucket) = 0;
  /// Moves the buckets in flight on by a stage. Returns whether any is left.
  virtual bool advance() = 0;
  /// After the last `advance`.
  virtual void complete() {}
  virtual std::vector<Bucket*> in_flight() = 0;

  /// The room that so many elements take in a buffer. Blocks never span two parameters.
  static int64_t room_for(int64_t count, const Kind& kind) {
    return kind.int8 ? tensor::int8_blocks(count) * tensor::kInt8Block : count;
  }
  /// The size of a buffer with so many, for `all_reduce`.
  [[nodiscard]] int64_t all_reduced_size(int64_t count, const Kind& kind) const;
  ShardCollectives::WaitForSums reduce_scatter(RowSets sets, const Kind& kind,
                                               tensor::Pool& pool) const;
  ShardCollectives::Wait all_reduce(const at::Tensor& values, const Kind& kind,
                                    tensor::Pool& pool) const;

  const Links links_;

 private:
  void send_filling();

  int64_t filling_bytes_ = 0;
  int64_t last_bytes_ = 0;
  bool advanced_ = false;
  std::deque<Bucket> filling_;
};

std::unique_ptr<Reducer> make_host_reducer(const Reducer::Links& links);
std::unique_ptr<Reducer> make_device_reducer(const Reducer::Links& links);

}  // namespace shardkit::comm
