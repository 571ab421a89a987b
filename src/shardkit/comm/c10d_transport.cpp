#include "shardkit/comm/c10d_transport.h"

#include <deque>
#include <map>
#include <utility>

#include "shardkit/base/error.h"
#include "shardkit/comm/collectives.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::comm {
namespace {

/// By parameter: sums over one replica that are yet to be summed over all.
using HeldBack = std::map<size_t, at::Tensor>;

/// A reduction of the parameters that share a reduce dtype, on its way through the two stages.
struct Flight {
  struct Entry {
    Reduction::Item item;
    int64_t offset = 0;  ///< In elements, within a row.
    int64_t numel = 0;   ///< Of this rank's shard.
  };

  std::vector<Entry> entries;
  std::shared_ptr<HeldBack> held_back;
  bool across_replicas = true;
  Collectives::Pending pending;
};

class C10dTransport final : public Transport, public std::enable_shared_from_this<C10dTransport> {
 public:
  explicit C10dTransport(Connection connection) : connection_(std::move(connection)) {
    const Position& at = position();
    within_replica = connect_evenly_spaced("replica", at.rank - at.shard(), at.shards, 1);
    across_replicas = connect_evenly_spaced("across", at.shard(), at.replicas, at.shards);
  }

  std::unique_ptr<Bank> allocate(BankSpec spec, std::shared_ptr<tensor::Pool> pool) override;

  [[nodiscard]] bool gathers_locally() const override { return false; }
  [[nodiscard]] const Position& position() const { return connection_.position; }
  [[nodiscard]] at::Device device() const { return connection_.device; }

  void settle() override {
    while (!scattering_.empty() || !crossing_.empty()) advance();
  }

  void forget_targets() override {
    for (auto* stage : {&scattering_, &crossing_}) {
      for (Flight& flight : *stage) {
        for (Flight::Entry& entry : flight.entries) entry.item.target = at::Tensor();
      }
    }
  }

  /// Moves every reduction on by one stage. Each thus overlaps the backward of one more unit.
  void advance() {
    for (; !crossing_.empty(); crossing_.pop_front()) {
      deliver(crossing_.front(), crossing_.front().pending());
    }
    for (; !scattering_.empty(); scattering_.pop_front()) {
      Flight& flight = scattering_.front();
      const at::Tensor total = flight.pending();
      if (position().replicas == 1) {
        deliver(flight, total);
      } else if (exchange_held_back(flight, total); flight.across_replicas) {
        flight.pending = across_replicas->all_reduce(total);
        crossing_.push_back(std::move(flight));
      }
    }
  }

  void launch(Flight flight) { scattering_.push_back(std::move(flight)); }

  /// The `count` neighbours that include this rank.
  Collectives& neighbours(int count) {
    std::unique_ptr<Collectives>& found = neighbours_[count];
    const int first = position().rank / count * count;
    if (!found) found = connect_evenly_spaced(concat("near", count), first, count, 1);
    return *found;
  }

  std::unique_ptr<Collectives> within_replica;
  std::unique_ptr<Collectives> across_replicas;

 private:
  std::unique_ptr<Collectives> connect_evenly_spaced(const std::string& name, int first, int count,
                                                     int stride) {
    std::vector<int> members;
    for (int i = 0; i < count; ++i) members.push_back(first + i * stride);
    return connect_collectives(connection_, connection_.peers.subset(name, members));
  }

  static void deliver(const Flight& flight, const at::Tensor& total) {
    for (const auto& [item, offset, numel] : flight.entries) {
      if (!item.target.defined()) continue;
      const at::Tensor sum = total.narrow(0, offset, numel).view(item.target.sizes());
      item.accumulate ? item.target.add_(sum.to(item.target.device())) : item.target.copy_(sum);
    }
  }

  /// Adds what earlier reductions kept back to `total`, and keeps that back if it stays here.
  static void exchange_held_back(const Flight& flight, const at::Tensor& total) {
    for (const auto& [item, offset, numel] : flight.entries) {
      const at::Tensor sum = total.narrow(0, offset, numel);
      if (auto earlier = flight.held_back->extract(item.param)) sum.add_(earlier.mapped());
      if (flight.across_replicas || !item.target.defined()) continue;
      flight.held_back->emplace(item.param, sum.clone());
      if (!item.accumulate) item.target.zero_();
    }
  }

  Connection connection_;
  std::map<int, std::unique_ptr<Collectives>> neighbours_;
  std::deque<Flight> scattering_;
  std::deque<Flight> crossing_;
};

/// Where each parameter lies in a gather's rows of bytes.
struct GatherLayout {
  explicit GatherLayout(std::vector<ParamSpec> specs) : params(std::move(specs)) {
    for (const ParamSpec& param : params) {
      offsets.push_back(row_bytes);
      row_bytes += tensor::align(param.split.row_size() * c10::elementSize(param.compute_dtype));
    }
  }

  /// One parameter's part of all rows, in its own dtype.
  [[nodiscard]] at::Tensor rows_of(size_t param, const at::Tensor& bytes) const {
    const auto element = static_cast<int64_t>(c10::elementSize(params[param].compute_dtype));
    return bytes.view(params[param].compute_dtype)
        .narrow(1, offsets[param] / element, params[param].split.row_size());
  }

  std::vector<ParamSpec> params;
  std::vector<int64_t> offsets;
  int64_t row_bytes = 0;
};

class StagedGather final : public Gather {
 public:
  StagedGather(Collectives::Pending pending, std::shared_ptr<const GatherLayout> layout,
               std::shared_ptr<tensor::Pool> pool)
      : pending_(std::move(pending)), layout_(std::move(layout)), pool_(std::move(pool)) {}

  std::vector<at::DataPtr> take() override {
    const at::Tensor bytes = pending_();
    std::vector<at::DataPtr> wholes;
    for (size_t i = 0; i < layout_->params.size(); ++i) {
      const ParamSpec& param = layout_->params[i];
      const at::Tensor whole =
          pool_->empty(param.split.shape(), param.compute_dtype, bytes.device());
      if (whole.numel() > 0) param.split.unpack(layout_->rows_of(i, bytes), whole);
      wholes.push_back(tensor::take_memory(whole));
    }
    return wholes;
  }

  void discard() override { pending_(); }

 private:
  Collectives::Pending pending_;
  std::shared_ptr<const GatherLayout> layout_;
  std::shared_ptr<tensor::Pool> pool_;
};

class C10dBank final : public Bank {
 public:
  C10dBank(BankSpec spec, std::shared_ptr<C10dTransport> transport,
           std::shared_ptr<tensor::Pool> pool)
      : layout_(std::make_shared<GatherLayout>(std::move(spec.params))),
        home_(spec.home),
        keep_across_(spec.keep_across),
        position_(transport->position()),
        transport_(std::move(transport)),
        pool_(std::move(pool)),
        shards_(layout_->params.size()) {
    if (keep_across_ > 0) transport_->neighbours(keep_across_);
  }

  at::Tensor hold(size_t param, const at::Tensor& values) override {
    const bool usable = values.device() == home_ && values.is_contiguous() &&
                        values.storage().nbytes() == values.nbytes() && !values.is_inference();
    shards_[param] = usable
                         ? values.detach()
                         : pool_->empty(values.sizes(), values.scalar_type(), home_).copy_(values);
    return shards_[param];
  }

  void copy_first_replica() override {
    for (const at::Tensor& shard : shards_) {
      if (shard.numel() == 0) continue;
      const at::Tensor moving = shard.to(transport_->device());
      transport_->across_replicas->broadcast_from_first(moving)();
      if (!moving.is_same(shard)) shard.copy_(moving);
    }
  }

  std::unique_ptr<Gather> start_gather(GatherFor purpose) override {
    const at::Tensor bytes =
        pool_->empty({position_.shards, layout_->row_bytes}, at::kByte, transport_->device());
    // Whether a slice is kept follows from the ops alone, so all ranks take the same branch.
    const std::shared_ptr<at::Tensor> kept = std::exchange(kept_, nullptr);
    Collectives::Pending pending = purpose == GatherFor::kBackward && kept
                                       ? gather_from_neighbours(*kept, bytes)
                                       : gather_from_shards(bytes);
    if (purpose == GatherFor::kForward && keep_across_ > 0) {
      kept_ = std::make_shared<at::Tensor>();
      pending = [pending, slice = kept_, count = keep_across_, rank = position_.rank] {
        at::Tensor all = pending();
        *slice = all.view({count, -1})[rank % count].clone();
        return all;
      };
    }
    return std::make_unique<StagedGather>(std::move(pending), layout_, pool_);
  }

  void start_reduce(Reduction reduction) override {
    transport_->advance();
    std::map<at::ScalarType, std::pair<Flight, int64_t>> by_dtype;
    for (Reduction::Item& item : reduction.items) {
      const ParamSpec& param = layout_->params[item.param];
      auto& [flight, row_size] = by_dtype[param.reduce_dtype];
      flight.entries.push_back({std::move(item), row_size, param.split.numel(position_.shard())});
      row_size += param.split.row_size();
    }
    for (auto& [dtype, sized] : by_dtype) {
      auto& [flight, row_size] = sized;
      const at::Tensor rows =
          pool_->empty({position_.shards, row_size}, dtype, transport_->device());
      for (Flight::Entry& entry : flight.entries) {
        const tensor::Split& split = layout_->params[entry.item.param].split;
        const at::Tensor part = rows.narrow(1, entry.offset, split.row_size());
        if (const at::Tensor whole = std::move(entry.item.whole); whole.defined()) {
          split.pack(whole, part);
        } else {
          part.zero_();
        }
      }
      flight.held_back = held_back_;
      flight.across_replicas = reduction.across_replicas;
      flight.pending = transport_->within_replica->reduce_scatter(rows, reduction.scale, *pool_);
      transport_->launch(std::move(flight));
    }
  }

  void drop_held_back(size_t param) override { held_back_->erase(param); }

 private:
  Collectives::Pending gather_from_shards(const at::Tensor& bytes) {
    for (size_t i = 0; i < shards_.size(); ++i) {
      if (shards_[i].numel() == 0) continue;
      layout_->rows_of(i, bytes)[position_.shard()]
          .narrow(0, 0, shards_[i].numel())
          .copy_(shards_[i].view(-1));
    }
    return transport_->within_replica->all_gather(bytes);
  }

  Collectives::Pending gather_from_neighbours(const at::Tensor& slice, const at::Tensor& bytes) {
    const at::Tensor slices = bytes.view({keep_across_, -1});
    slices[position_.rank % keep_across_].copy_(slice);
    return [bytes, pending = transport_->neighbours(keep_across_).all_gather(slices)] {
      pending();
      return bytes;
    };
  }

  std::shared_ptr<const GatherLayout> layout_;
  at::Device home_;
  int keep_across_;
  Position position_;
  std::shared_ptr<C10dTransport> transport_;
  std::shared_ptr<tensor::Pool> pool_;
  std::vector<at::Tensor> shards_;
  std::shared_ptr<at::Tensor> kept_;  ///< This rank's slice of the last forward's gather.
  std::shared_ptr<HeldBack> held_back_ = std::make_shared<HeldBack>();
};

std::unique_ptr<Bank> C10dTransport::allocate(BankSpec spec, std::shared_ptr<tensor::Pool> pool) {
  return std::make_unique<C10dBank>(std::move(spec), shared_from_this(), std::move(pool));
}

}  // namespace

std::shared_ptr<Transport> make_c10d_transport(const Connection& connection) {
  return std::make_shared<C10dTransport>(connection);
}

}  // namespace shardkit::comm
