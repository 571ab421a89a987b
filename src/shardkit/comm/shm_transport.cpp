#include <c10/util/accumulate.h>

#include <utility>

#include "shardkit/comm/shm_ring.h"
#include "shardkit/comm/transports.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::comm {
namespace {

class ShmTransport final : public Transport, public std::enable_shared_from_this<ShmTransport> {
 public:
  ShmTransport(std::shared_ptr<ShmChannel> channel, Connection connection)
      : channel(std::move(channel)),
        position(connection.position),
        seeds(position.rank),
        connection_(std::move(connection)) {}

  std::unique_ptr<ShardExchange> allocate(ExchangeSpec spec,
                                          std::shared_ptr<tensor::Pool> pool) override;

  [[nodiscard]] bool gathers_locally() const override { return true; }

  [[nodiscard]] int64_t bytes_sent(const ParamSpec& spec, bool /*across_replicas*/) const override {
    const tensor::Split& split = spec.split;
    const int64_t copy =
        split.is_scalar() ? position.shards : c10::multiply_integers(split.shape());
    return (position.replicas * copy - split.numel(position.shard())) *
           static_cast<int64_t>(c10::elementSize(spec.reduce_dtype));
  }

  /// Over Gloo: its users send little beside what they compute, and need it to go on meanwhile.
  Collectives& whole_mesh() override {
    if (!whole_mesh_)
      whole_mesh_ = connect_collectives(connection_, connection_.peers.under("all"));
    return *whole_mesh_;
  }

  void wait_for_reductions() override {
    if (const auto ring = ring_.lock()) ring->drain();
  }

  void forget_targets() override {
    if (const auto ring = ring_.lock()) ring->forget_targets();
  }

  const std::shared_ptr<ShmChannel> channel;
  const Position position;
  tensor::RoundingSeeds seeds;

 private:
  Connection connection_;
  std::unique_ptr<Collectives> whole_mesh_;
  std::weak_ptr<ShmRing> ring_;  ///< The exchanges own it, so that it ends with the last model.
};

class FinishedGather final : public Gather {
 public:
  explicit FinishedGather(std::vector<at::DataPtr> unsharded) : unsharded_(std::move(unsharded)) {}

  std::vector<at::DataPtr> take() override { return std::move(unsharded_); }
  void wait() override {}

 private:
  std::vector<at::DataPtr> unsharded_;
};

/// The segment holds one region for each replica, and in it each parameter's rows, in the dtype
/// that modules compute with.
class ShmExchange final : public ShardExchange {
 public:
  ShmExchange(ExchangeSpec spec, std::shared_ptr<ShmTransport> transport,
              std::shared_ptr<ShmRing> ring, std::shared_ptr<tensor::Pool> pool)
      : params_(std::move(spec.params)),
        shards_(params_.size()),
        position_(transport->position),
        transport_(std::move(transport)),
        ring_(std::move(ring)),
        pool_(std::move(pool)) {
    const Area area = share_area(&ParamSpec::compute_dtype, position_.replicas);
    memory_ = area.memory;
    for (size_t i = 0; i < params_.size(); ++i) {
      unsharded_.push_back(area.rows_of(i, position_.replica()));
      published_.push_back(own_row(i, unsharded_.back(), params_[i].compute_dtype));
    }
  }

  void set_shard(size_t param, at::Tensor shard) override { shards_[param] = std::move(shard); }

  void publish(size_t param) override {
    tensor::copy_each(published_[param], shards_[param]);
    if (params_[param].int8_weights) tensor::round_to_int8(published_[param]);
  }

  void copy_first_replica() override {
    const Area area = share_area(&ParamSpec::dtype, 1);
    const auto row = [&](size_t i) { return own_row(i, area.rows_of(i, 0), params_[i].dtype); };
    const bool first = position_.replica() == 0;
    for (size_t i = 0; first && i < params_.size(); ++i) row(i).copy_(shards_[i]);
    transport_->channel->barrier("copying the first replica");
    for (size_t i = 0; !first && i < params_.size(); ++i) shards_[i].copy_(row(i));
  }

  std::unique_ptr<Gather> start_gather(GatherFor purpose) override {
    std::vector<at::DataPtr> unsharded;
    unsharded.reserve(params_.size());
    for (size_t i = 0; i < params_.size(); ++i) {
      const ParamSpec& param = params_[i];
      if (purpose != GatherFor::kUser && param.split.rows_are_contiguous()) {
        unsharded.emplace_back(unsharded_[i], at::kCPU);
        continue;
      }
      const at::Tensor full = pool_->empty(param.split.shape(), param.compute_dtype, at::kCPU);
      param.split.unpack(
          tensor::over(at::DataPtr(unsharded_[i], at::kCPU),
                       {position_.shards, param.split.row_size()}, param.compute_dtype),
          full);
      unsharded.push_back(tensor::take_memory(full));
    }
    return std::make_unique<FinishedGather>(std::move(unsharded));
  }

  void start_reduce(Reduction reduction) override {
    std::vector<ShmRing::Transfer> transfers;
    transfers.reserve(reduction.items.size());
    for (Reduction::Item& item : reduction.items) {
      const ParamSpec& param = params_[item.param];
      const auto element = static_cast<int64_t>(c10::elementSize(param.reduce_dtype));
      const int64_t stride = param.split.is_scalar() ? 0 : param.split.row_size() * element;
      std::vector<ShmRing::Transfer::Row> rows(position_.size());
      for (int rank = 0; rank < position_.size(); ++rank) {
        const int shard = rank % position_.shards;
        rows[rank] = {shard * stride, param.split.numel(shard) * element};
      }
      transfers.push_back({as_rows(param, std::move(item.gradient)), param.reduce_dtype,
                           std::move(rows), std::move(item.target), item.accumulate,
                           reduction.scale});
    }
    ring_->submit(std::move(transfers));
  }

 private:
  /// Shared memory with room for all parameters' rows, once in each region.
  struct Area {
    std::shared_ptr<std::byte> memory;
    std::vector<int64_t> offsets;
    int64_t region_bytes = 0;

    [[nodiscard]] std::byte* rows_of(size_t param, int region) const {
      return memory.get() + region * region_bytes + offsets[param];
    }
  };

  /// Every rank must call it.
  [[nodiscard]] Area share_area(at::ScalarType ParamSpec::* dtype, int regions) const {
    Area area;
    for (const ParamSpec& param : params_) {
      area.offsets.push_back(area.region_bytes);
      area.region_bytes +=
          tensor::align(position_.shards * param.split.row_size() * c10::elementSize(param.*dtype));
    }
    area.memory =
        Segment::share(*transport_->channel, "fully_shard", area.region_bytes * regions)->map();
    return area;
  }

  [[nodiscard]] at::Tensor own_row(size_t param, std::byte* rows, at::ScalarType dtype) const {
    const tensor::Split& split = params_[param].split;
    std::byte* row = rows + position_.shard() * split.row_size() * c10::elementSize(dtype);
    return tensor::over(at::DataPtr(row, at::kCPU), split.box(position_.shard()).sizes, dtype);
  }

  at::Tensor as_rows(const ParamSpec& param, at::Tensor gradient) {
    if (gradient.defined() && param.int8_gradients) return rounded_rows(param.split, gradient);
    if (!gradient.defined() || (param.split.rows_are_contiguous() && gradient.is_contiguous() &&
                                gradient.scalar_type() == param.reduce_dtype)) {
      return gradient;
    }
    at::Tensor rows =
        pool_->empty({position_.shards, param.split.row_size()}, param.reduce_dtype, at::kCPU);
    param.split.pack(gradient, rows);
    return rows;
  }

  /// It saves nothing here, but a run on one host then shows what compression does to training.
  at::Tensor rounded_rows(const tensor::Split& split, const at::Tensor& gradient) {
    at::Tensor rows = pool_->empty({position_.shards, split.row_size()}, at::kFloat, at::kCPU);
    split.pack(gradient, rows);
    for (int shard = 0; shard < position_.shards; ++shard) {
      if (position_.replicas == 1 && shard == position_.rank) continue;
      tensor::round_to_int8(rows[shard].narrow(0, 0, split.numel(shard)), transport_->seeds.next());
    }
    return rows;
  }

  std::vector<ParamSpec> params_;
  std::vector<at::Tensor> shards_;
  Position position_;
  std::shared_ptr<ShmTransport> transport_;
  std::shared_ptr<ShmRing> ring_;
  std::shared_ptr<tensor::Pool> pool_;
  std::shared_ptr<std::byte> memory_;
  std::vector<std::byte*> unsharded_;  ///< Where each parameter's rows begin, for this replica.
  std::vector<at::Tensor> published_;  ///< This rank's row of each.
};

std::unique_ptr<ShardExchange> ShmTransport::allocate(ExchangeSpec spec,
                                                      std::shared_ptr<tensor::Pool> pool) {
  // Ranks may drop a model at different times. If one has no ring left, none can use the old one.
  std::shared_ptr<ShmRing> ring = ring_.lock();
  if (channel->any("fully_shard", !ring)) {
    ring_ = ring = std::make_shared<ShmRing>(channel);
  }
  return std::make_unique<ShmExchange>(std::move(spec), shared_from_this(), std::move(ring),
                                       std::move(pool));
}

}  // namespace

std::shared_ptr<Transport> make_shm_transport(std::shared_ptr<ShmChannel> channel,
                                              const Connection& connection) {
  return std::make_shared<ShmTransport>(std::move(channel), connection);
}

}  // namespace shardkit::comm
