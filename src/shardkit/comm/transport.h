#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "shardkit/tensor/int8.h"
#include "shardkit/tensor/pool.h"
#include "shardkit/tensor/split.h"

namespace shardkit::comm {

class Collectives;

/// A rank's place in a mesh of `replicas` copies of the model, each split over `shards` ranks.
struct Position {
  int rank = 0;
  int replicas = 1;
  int shards = 1;

  [[nodiscard]] int size() const { return replicas * shards; }
  [[nodiscard]] int replica() const { return rank / shards; }
  [[nodiscard]] int shard() const { return rank % shards; }
};

/// See Reduction::Item::accumulate.
constexpr size_t kLargestOwnTarget = size_t{256} << 10;

struct ParamSpec {
  tensor::Split split;
  at::ScalarType dtype = at::kFloat;          ///< Of the shard and its gradient.
  at::ScalarType compute_dtype = at::kFloat;  ///< Of the unsharded parameter.
  at::ScalarType reduce_dtype = at::kFloat;
  /// Each shard, in the compute dtype, is rounded to int8 blocks, and all ranks get those values.
  bool int8_weights = false;
  /// Gradients cross the slowest link as int8 blocks: on a hybrid mesh, that between replicas.
  /// `reduce_dtype` is then float32.
  bool int8_gradients = false;

  /// What so many of a shard's elements take in a gather, and in a reduction on the slowest link.
  [[nodiscard]] int64_t gathered_bytes(int64_t count) const {
    return int8_weights ? tensor::int8_bytes(count)
                        : count * static_cast<int64_t>(c10::elementSize(compute_dtype));
  }
  [[nodiscard]] int64_t reduced_bytes(int64_t count) const {
    return int8_gradients ? tensor::int8_bytes(count)
                          : count * static_cast<int64_t>(c10::elementSize(reduce_dtype));
  }
};

struct ExchangeSpec {
  std::vector<ParamSpec> params;
  at::Device home = at::kCPU;  ///< Where the shards rest. Gathers land on the transport's device.
  /// FSDP2's integer `reshard_after_forward`, or 0: until backward, shard over only so many ranks.
  int keep_across = 0;
};

enum class GatherFor : uint8_t {
  kForward,    ///< A backward may follow.
  kInference,  ///< None will.
  kBackward,
  kUser,  ///< The results must be private copies.
};

/// A gather in flight. Dropping it is safe.
class Gather {
 public:
  virtual ~Gather() = default;
  /// Every rank must call it, whether or not it goes on to take the result.
  virtual void wait() = 0;
  /// Each unsharded parameter's memory. Except for kUser, it may be freed with the ShardExchange.
  virtual std::vector<at::DataPtr> take() = 0;
};

/// "Sum these gradients over all ranks into these shards." Every rank lists the same parameters.
struct Reduction {
  struct Item {
    size_t param = 0;
    at::Tensor gradient;  ///< At full size, with no lazy flags. Undefined stands for zeros.
    at::Tensor target;    ///< Contiguous and like the shard. If undefined, the sum is dropped.
    /// If not, the target is new, and may become a view of the transport's result. On an
    /// accelerator one that is larger than kLargestOwnTarget then has no memory yet.
    bool accumulate = false;
    /// A sum over this replica that is yet to be summed over all. The reduction takes it along.
    std::shared_ptr<at::Tensor> held_back;
  };

  std::vector<Item> items;
  double scale = 1;
  /// If false, the transport may leave the replica's sums in `held_back`, and zeros in the targets.
  bool across_replicas = true;
};

/// The shards of one unit's parameters on this rank. They stay in the user's memory. Except for
/// `set_shard`, and `publish` on a transport that gathers locally, every rank must make each call,
/// in one order across all exchanges.
class ShardExchange {
 public:
  virtual ~ShardExchange() = default;

  /// `shard` lies on the home device, and may have any strides.
  virtual void set_shard(size_t param, at::Tensor shard) = 0;
  /// Brings up to date, or drops, the copies of the shard that the transport keeps.
  virtual void publish(size_t param) = 0;
  /// Gives all replicas the first one's shards.
  virtual void copy_first_replica() = 0;

  /// The gather may wait for others until `Transport::send_gathers`.
  virtual std::unique_ptr<Gather> start_gather(GatherFor purpose) = 0;

  /// The reduction may wait for others until `Transport::send_reductions`. The targets are ready
  /// after `Transport::wait_for_reductions`.
  virtual void start_reduce(Reduction reduction) = 0;
};

/// Moves parameters and gradients between the ranks of a mesh. One thread uses it at a time.
///
/// A call, here or on an exchange, that runs out of memory can be made again, and then sends just
/// what the other ranks expect. A backend's failure is a PeerError.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Every rank must call it. The exchange keeps the transport and the pool alive.
  virtual std::unique_ptr<ShardExchange> allocate(ExchangeSpec spec,
                                                  std::shared_ptr<tensor::Pool> pool) = 0;

  /// Whether a gather involves no other rank. It then reads what the ranks have published, so
  /// the caller must put a barrier before and after each round of `publish`.
  [[nodiscard]] virtual bool gathers_locally() const = 0;

  /// How many this rank sends to reduce one parameter.
  [[nodiscard]] virtual int64_t bytes_sent(const ParamSpec& spec, bool across_replicas) const = 0;

  /// Among all ranks of the mesh, for use between passes. Every rank must make the first call.
  virtual Collectives& whole_mesh() = 0;

  /// For a transport on an accelerator: every rank's scalar, with no wait on the host. Every rank
  /// must call it, between passes.
  virtual at::Tensor gather_scalars(const at::Tensor& /*mine*/) { return {}; }

  /// Shards may have changed. On an accelerator, later gathers wait for the current stream.
  virtual void follow_edits() {}
  /// Sends the gathers that have been started, together. They can be taken only after it.
  virtual void send_gathers() {}
  /// Sends the reductions that have been started, if they fill a bucket.
  virtual void send_reductions(int64_t /*bucket_bytes*/) {}
  /// Completes the reductions that have been started.
  virtual void wait_for_reductions() = 0;
  /// The reductions in flight will not touch their targets. It does not communicate.
  virtual void forget_targets() = 0;
};

}  // namespace shardkit::comm
