#include "shardkit/comm/shm_transport.h"

#include <c10/util/accumulate.h>

#include <cstring>
#include <utility>

#include "shardkit/comm/shm_ring.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::comm {
namespace {

class ShmTransport final : public Transport, public std::enable_shared_from_this<ShmTransport> {
 public:
  ShmTransport(std::shared_ptr<ShmChannel> channel, Position position)
      : channel(std::move(channel)), position(position) {}

  std::unique_ptr<Bank> allocate(BankSpec spec, std::shared_ptr<tensor::Pool> pool) override;

  [[nodiscard]] bool gathers_locally() const override { return true; }

  [[nodiscard]] int64_t elements_sent(const tensor::Split& split,
                                      bool /*across_replicas*/) const override {
    const int64_t copy =
        split.is_scalar() ? position.shards : c10::multiply_integers(split.shape());
    return position.replicas * copy - split.numel(position.shard());
  }

  void settle() override {
    if (const auto ring = ring_.lock()) ring->drain();
  }

  void forget_targets() override {
    if (const auto ring = ring_.lock()) ring->forget_targets();
  }

  const std::shared_ptr<ShmChannel> channel;
  const Position position;
  const PrivatePages private_pages;

 private:
  std::weak_ptr<ShmRing> ring_;  ///< The banks own it, so that it ends with the last model.
};

class FinishedGather final : public Gather {
 public:
  explicit FinishedGather(std::vector<at::DataPtr> wholes) : wholes_(std::move(wholes)) {}

  std::vector<at::DataPtr> take() override { return std::move(wholes_); }
  void wait() override {}

 private:
  std::vector<at::DataPtr> wholes_;
};

/// The segment holds one region for each replica, and in it each parameter's rows.
class ShmBank final : public Bank {
 public:
  ShmBank(BankSpec spec, std::shared_ptr<ShmTransport> transport, std::shared_ptr<ShmRing> ring,
          std::shared_ptr<tensor::Pool> pool)
      : params_(std::move(spec.params)),
        shards_(params_.size()),
        position_(transport->position),
        transport_(std::move(transport)),
        ring_(std::move(ring)),
        pool_(std::move(pool)) {
    for (size_t i = 0; i < params_.size(); ++i) {
      offsets_.push_back(region_bytes_);
      region_bytes_ += tensor::align(position_.shards * row_bytes(i));
    }
    const auto page = static_cast<int64_t>(page_size());
    region_bytes_ = (region_bytes_ + page - 1) / page * page;
    const auto segment =
        Segment::share(*transport_->channel, "fully_shard", region_bytes_ * position_.replicas);
    shared_ = segment->map();
    // Modules compute with this view. If one writes to a weight, as Embedding(max_norm) does, it
    // gets a private page, as it would get a private copy from any other transport.
    view_ = segment->map_copy_on_write();
  }

  at::Tensor hold(size_t param, const at::Tensor& values) override {
    at::Tensor& shard = shards_[param];
    if (shard.defined() && values.is_set_to(shard)) return shard;
    if (shard.defined() && shard.storage().use_count() > 1) move_out(shard);
    std::byte* place = shared_.get() + shard_offset(param, position_.replica());
    shard = tensor::over(tensor::borrow(place, shared_),
                         params_[param].split.box(position_.shard()).sizes, params_[param].dtype);
    return shard.copy_(values);
  }

  void copy_first_replica() override {
    transport_->channel->barrier("copying the first replica");
    for (size_t i = 0; position_.replica() > 0 && i < params_.size(); ++i) {
      std::memcpy(shared_.get() + shard_offset(i, position_.replica()),
                  shared_.get() + shard_offset(i, 0), row_bytes(i));
    }
    transport_->channel->barrier("copying the first replica");
  }

  std::unique_ptr<Gather> start_gather(GatherFor purpose) override {
    std::vector<at::DataPtr> wholes;
    wholes.reserve(params_.size());
    for (size_t i = 0; i < params_.size(); ++i) {
      const ParamSpec& param = params_[i];
      const int64_t offset = position_.replica() * region_bytes_ + offsets_[i];
      if (purpose != GatherFor::kUser && param.split.rows_are_whole() &&
          param.compute_dtype == param.dtype) {
        wholes.push_back(tensor::borrow(view_.get() + offset, view_));
        if (!std::exchange(view_lent_, true)) faults_when_lent_ = PrivatePages::faults();
        continue;
      }
      const at::Tensor whole = pool_->empty(param.split.shape(), param.compute_dtype, at::kCPU);
      param.split.unpack(tensor::over(at::DataPtr(shared_.get() + offset, at::kCPU),
                                      {position_.shards, param.split.row_size()}, param.dtype),
                         whole);
      wholes.push_back(tensor::take_memory(whole));
    }
    return std::make_unique<FinishedGather>(std::move(wholes));
  }

  void released() override {
    if (!std::exchange(view_lent_, false)) return;
    transport_->private_pages.drop(view_.get() + position_.replica() * region_bytes_, region_bytes_,
                                   faults_when_lent_);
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
      transfers.push_back({as_rows(param, std::move(item.whole)), param.reduce_dtype,
                           std::move(rows), std::move(item.target), item.accumulate,
                           reduction.scale});
    }
    ring_->submit(std::move(transfers));
  }

 private:
  /// The user still holds a shard that was replaced, in a state dict say, so it gets private
  /// memory.
  void move_out(const at::Tensor& shard) const {
    // The mapping stays, for arrays that were made from the tensor and point into it.
    const auto owners =
        std::make_shared<std::pair<at::Tensor, std::shared_ptr<std::byte>>>(shard.clone(), shared_);
    tensor::refill(shard, tensor::borrow(owners->first.mutable_data_ptr(), owners));
  }

  [[nodiscard]] int64_t row_bytes(size_t param) const {
    return params_[param].split.row_size() * c10::elementSize(params_[param].dtype);
  }

  [[nodiscard]] int64_t shard_offset(size_t param, int replica) const {
    return replica * region_bytes_ + offsets_[param] + position_.shard() * row_bytes(param);
  }

  at::Tensor as_rows(const ParamSpec& param, at::Tensor gradient) {
    if (!gradient.defined() || (param.split.rows_are_whole() && gradient.is_contiguous() &&
                                gradient.scalar_type() == param.reduce_dtype)) {
      return gradient;
    }
    at::Tensor rows =
        pool_->empty({position_.shards, param.split.row_size()}, param.reduce_dtype, at::kCPU);
    param.split.pack(gradient, rows);
    return rows;
  }

  std::vector<ParamSpec> params_;
  std::vector<at::Tensor> shards_;
  Position position_;
  std::shared_ptr<ShmTransport> transport_;
  std::shared_ptr<ShmRing> ring_;
  std::shared_ptr<tensor::Pool> pool_;
  std::vector<int64_t> offsets_;
  int64_t region_bytes_ = 0;
  std::shared_ptr<std::byte> shared_;
  std::shared_ptr<std::byte> view_;
  bool view_lent_ = false;
  int64_t faults_when_lent_ = 0;
};

std::unique_ptr<Bank> ShmTransport::allocate(BankSpec spec, std::shared_ptr<tensor::Pool> pool) {
  // Ranks may drop a model at different times. If one has no ring left, none can use the old one.
  std::shared_ptr<ShmRing> ring = ring_.lock();
  if (channel->any("fully_shard", !ring)) {
    ring_ = ring = std::make_shared<ShmRing>(channel);
  }
  return std::make_unique<ShmBank>(std::move(spec), shared_from_this(), std::move(ring),
                                   std::move(pool));
}

}  // namespace

std::shared_ptr<Transport> make_shm_transport(std::shared_ptr<ShmChannel> channel,
                                              Position position) {
  return std::make_shared<ShmTransport>(std::move(channel), position);
}

}  // namespace shardkit::comm
