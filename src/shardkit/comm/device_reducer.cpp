// On an accelerator a bucket costs a few launches, however many gradients it has: one packs them,
// and the result of the collective becomes their memory.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardkit/comm/reducer.h"
#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/stream.h"

namespace shardkit::comm {
namespace {

/// Packing stays on the compute stream, so that the full-size gradients are freed at once. What
/// follows the reduce-scatter runs beside it: scaling, the all-reduce, the cast and offloading.
class DeviceReducer final : public Reducer {
 public:
  explicit DeviceReducer(const Links& links) : Reducer(links), side_(links.device) {}

 private:
  struct Sent {
    Bucket bucket;
    at::Tensor rows;  ///< The packed gradients, until the stream has waited for `scattered`.
    ShardCollectives::WaitForSums scatter;  ///< With int8 it has the encoded rows, as long.
    std::vector<at::Tensor> in_use;         ///< Until it has waited for `done`.
    /// Laid out as a row, in the shards' dtype and on their device. Undefined stands for zeros.
    at::Tensor result;
    tensor::Mark scattered;
    tensor::Mark done;
  };

  void send(Bucket& bucket) override {
    const Kind kind = bucket.kind;
    const bool holds_back = links_.position.replicas > 1 && !kind.across_replicas;
    const bool offloaded = kind.home != links_.device;
    tensor::Pool& pool = *bucket.entries.front().context.pool;
    Sent sent{.rows = pack(bucket, pool)};
    const int64_t size = sent.rows.size(1);
    if (holds_back) give_targets_memory(bucket);
    at::Tensor cast;
    const auto start = [&] {
      if (!holds_back && kind.dtype != kind.reduce_dtype) {
        cast = pool.empty({size}, kind.dtype, links_.device);
      }
      sent.scatter = reduce_scatter({sent.rows}, kind, pool);
    };
    if (offloaded && !holds_back) {
      sent.result = at::empty({size}, at::dtype(kind.dtype).pinned_memory(true));
    }
    // What only the side stream uses is its own, and so is freed at once.
    if (!offloaded) start();
    side_.follow();
    sent.done = side_.run([&] {
      if (offloaded) start();
      sent.bucket = std::move(bucket);
      const Addends sums = sent.scatter().at(0);
      if (!kind.int8) sent.scatter = nullptr;
      sent.scattered = tensor::Mark::of_current_stream(links_.device);
      at::Tensor sum = sums.terms.at(0);
      if (!offloaded || sum.is_alias_of(sent.rows)) sent.in_use = {sum, cast};
      // Both collectives take the mean, which is mostly all that is wanted.
      const double factor = sums.scale * links_.position.replicas * kind.scale;
      if (std::abs(factor - 1) > 1e-12) sum.mul_(factor);
      if (links_.position.replicas > 1) exchange_held_back(sent, sum, holds_back);
      if (holds_back) return;
      all_reduce(sum, kind, pool)();
      if (cast.defined()) sum = cast.copy_(sum);
      sent.result = offloaded ? sent.result.copy_(sum, /*non_blocking=*/true) : sum;
    });
    if (sent.result.defined()) lend_result(sent);
    sent_.push_back(std::move(sent));
  }

  /// Sets the entries' offsets, and frees their gradients.
  at::Tensor pack(Bucket& bucket, tensor::Pool& pool) const {
    const int shards = links_.position.shards;
    const at::TensorOptions options = at::dtype(common_dtype(bucket)).device(links_.device);
    std::vector<at::Tensor> pieces;
    int64_t size = 0;
    const auto pad_to = [&](int64_t end) {
      if (end > size)
        pieces.push_back(at::zeros({shards, end - std::exchange(size, end)}, options));
    };
    for (Entry& entry : bucket.entries) {
      const tensor::Split& split = entry.split();
      pad_to(room_for(size, bucket.kind));
      const at::Tensor full = std::move(entry.item.gradient);
      entry.offset = std::exchange(size, size + split.row_size());
      if (split.row_size() == 0) continue;
      if (full.defined() && split.rows_are_contiguous() && !split.is_scalar()) {
        const at::Tensor dense = full.to(options).contiguous();
        pieces.push_back(split.dim() == 0 ? dense : dense.view({split.shape()[split.dim()], -1}));
        continue;
      }
      pieces.push_back(at::zeros({shards, split.row_size()}, options));
      if (full.defined()) split.pack(full, pieces.back());
    }
    pad_to(all_reduced_size(size, bucket.kind));
    at::Tensor rows = pool.empty({shards, size}, bucket.kind.reduce_dtype, links_.device);
    if (!pieces.empty()) at::_chunk_cat_out(rows, pieces, 0, shards);
    return rows;
  }

  /// The kernel casts as it packs, but takes only one dtype.
  static at::ScalarType common_dtype(const Bucket& bucket) {
    std::optional<at::ScalarType> common;
    for (const Entry& entry : bucket.entries) {
      if (!entry.item.gradient.defined()) continue;
      const at::ScalarType dtype = entry.item.gradient.scalar_type();
      if (common.value_or(dtype) != dtype) return bucket.kind.reduce_dtype;
      common = dtype;
    }
    return common.value_or(bucket.kind.reduce_dtype);
  }

  /// Adds the sums that earlier reductions held back, and holds back the new ones if asked.
  static void exchange_held_back(Sent& sent, const at::Tensor& sum, bool holds_back) {
    std::vector<at::Tensor> sums;
    std::vector<at::Tensor> earlier;
    for (const Entry& entry : sent.bucket.entries) {
      if (!entry.item.target.defined() || entry.numel == 0) continue;
      at::Tensor& held_back = *entry.item.held_back;
      if (!held_back.defined() && !holds_back) continue;
      const at::Tensor own = sum.narrow(0, entry.offset, entry.numel);
      if (at::Tensor old = std::exchange(held_back, holds_back ? own : at::Tensor());
          old.defined()) {
        sums.push_back(own);
        earlier.push_back(std::move(old));
      }
    }
    if (!sums.empty()) at::_foreach_add_(sums, earlier);
    sent.in_use.insert(sent.in_use.end(), earlier.begin(), earlier.end());
  }

  bool advance() override {
    for (; !sent_.empty() && !sent_.front().rows.defined(); sent_.pop_front()) {
      Sent& sent = sent_.front();
      sent.done.wait_on_stream();
      sent.in_use.clear();
      sent.bucket.kind.home.is_cpu() ? offloaded_.push_back(std::move(sent)) : deliver(sent);
    }
    for (Sent& sent : sent_) {
      sent.scattered.wait_on_stream();
      sent.rows.reset();
      sent.scatter = nullptr;
    }
    return !sent_.empty();
  }

  void complete() override {
    if (!offloaded_.empty()) offloaded_.back().done.wait_on_host();
    for (; !offloaded_.empty(); offloaded_.pop_front()) deliver(offloaded_.front());
  }

  std::vector<Bucket*> in_flight() override {
    std::vector<Bucket*> buckets;
    for (auto* stage : {&sent_, &offloaded_}) {
      for (Sent& sent : *stage) buckets.push_back(&sent.bucket);
    }
    return buckets;
  }

  static void give_targets_memory(const Bucket& bucket) {
    for (const Entry& entry : bucket.entries) {
      const at::Tensor& target = entry.item.target;
      if (!target.defined() || target.storage().data() != nullptr) continue;
      tensor::share_memory_of(target, at::empty_like(target));
    }
  }

  static at::Tensor sum_for(const Entry& entry, const Sent& sent) {
    const at::Tensor& target = entry.item.target;
    return tensor::reinterpret(sent.result, target.scalar_type(), target.sizes(), target.strides(),
                               entry.offset);
  }

  /// For the targets that can be views of the result. They need nothing more.
  static void lend_result(Sent& sent) {
    for (Entry& entry : sent.bucket.entries) {
      at::Tensor& target = entry.item.target;
      if (!target.defined() || entry.numel == 0 || entry.item.accumulate) continue;
      if (!target.is_cpu() && target.nbytes() <= kLargestOwnTarget) continue;
      tensor::share_memory_of(target, sum_for(entry, sent));
      target.reset();
    }
  }

  /// On the compute stream, since autograd may be adding to the same gradients.
  static void deliver(const Sent& sent) {
    struct Pairs {
      std::vector<at::Tensor> targets, sums;
    } copied, added;
    for (const Entry& entry : sent.bucket.entries) {
      const at::Tensor& target = entry.item.target;
      if (!target.defined() || entry.numel == 0) continue;
      if (!sent.result.defined()) {
        if (!entry.item.accumulate) copied.targets.push_back(target);
        continue;
      }
      Pairs& pairs = entry.item.accumulate ? added : copied;
      pairs.targets.push_back(target);
      pairs.sums.push_back(sum_for(entry, sent));
    }
    if (!copied.targets.empty()) {
      copied.sums.empty() ? at::_foreach_zero_(copied.targets)
                          : at::_foreach_copy_(copied.targets, copied.sums);
    }
    if (!added.targets.empty()) at::_foreach_add_(added.targets, added.sums);
  }

  tensor::SideStream side_;
  std::deque<Sent> sent_;
  std::deque<Sent> offloaded_;  ///< The host may not read their results yet.
};

}  // namespace

std::unique_ptr<Reducer> make_device_reducer(const Reducer::Links& links) {
  return std::make_unique<DeviceReducer>(links);
}

}  // namespace shardkit::comm
