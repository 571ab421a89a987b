#include <ATen/ATen.h>

#include <map>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/comm/gather_bucket.h"
#include "shardkit/comm/reducer.h"
#include "shardkit/comm/transports.h"
#include "shardkit/tensor/stream.h"

namespace shardkit::comm {
namespace {

class C10dTransport final : public Transport, public std::enable_shared_from_this<C10dTransport> {
 public:
  C10dTransport(Connection connection, std::unique_ptr<ShardCollectives> within)
      : connection_(std::move(connection)),
        within_replica_(within ? std::move(within)
                               : connect_some("replica", position().rank - position().shard(),
                                              position().shards, 1)),
        across_replicas_(
            connect_some("across", position().shard(), position().replicas, position().shards)),
        reducer_((device().is_cpu() ? make_host_reducer : make_device_reducer)(
            {position(), device(), *within_replica_, *across_replicas_})),
        gather_stream_(device()) {}

  std::unique_ptr<ShardExchange> allocate(ExchangeSpec spec,
                                          std::shared_ptr<tensor::Pool> pool) override;

  [[nodiscard]] bool gathers_locally() const override { return false; }

  [[nodiscard]] int64_t bytes_sent(const ParamSpec& spec, bool across_replicas) const override {
    const Position& at = position();
    const int64_t count = spec.split.row_size();
    if (at.replicas == 1) return (at.shards - 1) * spec.reduced_bytes(count);
    const int64_t all_reduced =
        across_replicas ? spec.reduced_bytes(spec.split.numel(at.shard())) : 0;
    return (at.shards - 1) * count * static_cast<int64_t>(c10::elementSize(spec.reduce_dtype)) +
           2 * (at.replicas - 1) * all_reduced / at.replicas;
  }

  Collectives& whole_mesh() override {
    auto* replica = dynamic_cast<Collectives*>(within_replica_.get());
    return replica != nullptr && position().replicas == 1 ? *replica
                                                          : neighbours(position().size());
  }

  at::Tensor gather_scalars(const at::Tensor& mine) override {
    const at::Tensor all = mine.expand({position().replicas, position().shards}).contiguous();
    within_replica_->all_gather({all[position().replica()].unsqueeze(1)})();
    across_replicas_->all_gather({all})();
    return all;
  }

  void follow_edits() override { gather_stream_.follow(); }

  void send_gathers() override {
    if (!filling_) return;
    send(*filling_, filling_reads_host_);
    filling_.reset();
    filling_reads_host_ = false;
  }

  void send_reductions(int64_t bucket_bytes) override { reducer_->send_if_full(bucket_bytes); }

  void wait_for_reductions() override {
    reducer_->wait_for_reductions();
    // After the pass, the host may write to shards that the device is still reading.
    std::exchange(uploads_, {}).wait_on_host();
  }

  void forget_targets() override { reducer_->forget_targets(); }

  [[nodiscard]] const Position& position() const { return connection_.position; }
  [[nodiscard]] at::Device device() const { return connection_.device; }
  [[nodiscard]] Collectives& across_replicas() const { return *across_replicas_; }
  [[nodiscard]] Reducer& reducer() { return *reducer_; }

  void send(GatherBucket& bucket, bool reads_host) {
    const tensor::Mark copied = bucket.start(*within_replica_);
    if (reads_host) uploads_ = copied;
    // Nothing else would order a write to a shard after this short copy.
    if (!reads_host && !tensor::has_tripwires()) copied.wait_on_stream();
  }

  [[nodiscard]] std::shared_ptr<GatherBucket> new_bucket(std::shared_ptr<tensor::Pool> pool) const {
    return std::make_shared<GatherBucket>(position(), device(), std::move(pool), gather_stream_);
  }

  /// The bucket that `send_gathers` will send.
  std::shared_ptr<GatherBucket> filling(const std::shared_ptr<tensor::Pool>& pool,
                                        at::Device home) {
    if (!filling_) filling_ = new_bucket(pool);
    filling_reads_host_ |= home != device();
    return filling_;
  }

  /// The `count` neighbours that include this rank.
  Collectives& neighbours(int count) {
    std::unique_ptr<Collectives>& found = neighbours_[count];
    const int first = position().rank / count * count;
    if (!found) found = connect_some(concat("near", count), first, count, 1);
    return *found;
  }

 private:
  std::unique_ptr<Collectives> connect_some(const std::string& name, int first, int count,
                                            int stride) {
    return connect_collectives(connection_,
                               connection_.peers.evenly_spaced(name, first, count, stride));
  }

  Connection connection_;
  std::unique_ptr<ShardCollectives> within_replica_;
  std::unique_ptr<Collectives> across_replicas_;
  std::map<int, std::unique_ptr<Collectives>> neighbours_;
  std::unique_ptr<Reducer> reducer_;
  tensor::SideStream gather_stream_;
  std::shared_ptr<GatherBucket> filling_;
  bool filling_reads_host_ = false;
  tensor::Mark uploads_;
};

class BucketedGather final : public Gather {
 public:
  BucketedGather(std::shared_ptr<GatherBucket> bucket, size_t unit)
      : bucket_(std::move(bucket)), unit_(unit) {}

  std::vector<at::DataPtr> take() override { return bucket_->take(unit_); }
  void wait() override { bucket_->wait(); }

 private:
  std::shared_ptr<GatherBucket> bucket_;
  size_t unit_;
};

class C10dExchange final : public ShardExchange {
 public:
  C10dExchange(ExchangeSpec spec, std::shared_ptr<C10dTransport> transport,
               std::shared_ptr<tensor::Pool> pool)
      : home_(spec.home),
        keep_across_(spec.keep_across),
        transport_(std::move(transport)),
        shards_(spec.params.size()),
        context_{std::make_shared<std::vector<ParamSpec>>(std::move(spec.params)), std::move(pool),
                 home_} {
    if (keep_across_ > 0) transport_->neighbours(keep_across_);
  }

  void set_shard(size_t param, at::Tensor shard) override { shards_[param] = std::move(shard); }

  void publish(size_t /*param*/) override {
    kept_.reset();
    transport_->follow_edits();
  }

  void copy_first_replica() override {
    for (const at::Tensor& shard : shards_) {
      if (shard.numel() == 0) continue;
      const at::Tensor moving = shard.to(transport_->device()).contiguous();
      transport_->across_replicas().broadcast_from_first(moving)();
      if (!moving.is_same(shard)) shard.copy_(moving);
    }
  }

  std::unique_ptr<Gather> start_gather(GatherFor purpose) override {
    // Whether slices are kept follows from the ops alone, so all ranks take the same branch.
    if (purpose == GatherFor::kBackward && kept_) return gather_from_neighbours();
    if (purpose == GatherFor::kForward && keep_across_ > 0) return gather_and_keep_slices();
    kept_.reset();
    const std::shared_ptr<GatherBucket> bucket = transport_->filling(context_.pool, home_);
    return std::make_unique<BucketedGather>(bucket, bucket->add(context_.specs, shards_));
  }

  void start_reduce(Reduction reduction) override {
    transport_->reducer().add(context_, std::move(reduction));
  }

 private:
  /// Slices are cut from a bucket of this unit alone.
  std::shared_ptr<GatherBucket> own_bucket() const {
    auto bucket = transport_->new_bucket(context_.pool);
    bucket->add(context_.specs, shards_);
    return bucket;
  }

  std::unique_ptr<Gather> gather_and_keep_slices() {
    transport_->send_gathers();
    const std::shared_ptr<GatherBucket> bucket = own_bucket();
    transport_->send(*bucket, /*reads_host=*/home_ != transport_->device());
    kept_ = std::make_shared<RowSets>();
    bucket->keep_slices(keep_across_, kept_);
    return std::make_unique<BucketedGather>(bucket, 0);
  }

  std::unique_ptr<Gather> gather_from_neighbours() {
    const std::shared_ptr<GatherBucket> bucket = own_bucket();
    bucket->start_from_slices(transport_->neighbours(keep_across_), keep_across_, *kept_);
    kept_.reset();
    return std::make_unique<BucketedGather>(bucket, 0);
  }

  at::Device home_;
  int keep_across_;
  std::shared_ptr<C10dTransport> transport_;
  std::vector<at::Tensor> shards_;
  Reducer::Context context_;
  std::shared_ptr<RowSets> kept_;  ///< This rank's slices of the last forward's gather.
};

std::unique_ptr<ShardExchange> C10dTransport::allocate(ExchangeSpec spec,
                                                       std::shared_ptr<tensor::Pool> pool) {
  return std::make_unique<C10dExchange>(std::move(spec), shared_from_this(), std::move(pool));
}

}  // namespace

std::shared_ptr<Transport> make_c10d_transport(const Connection& connection,
                                               std::unique_ptr<ShardCollectives> within_replica) {
  return std::make_shared<C10dTransport>(connection, std::move(within_replica));
}

}  // namespace shardkit::comm
