// On CPUs, large gradients are sent as they lie, and the ranks' terms are summed straight into
// `grad`.
#include <ATen/ATen.h>

#include <utility>

#include "shardkit/comm/reducer.h"
#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {
namespace {

class HostReducer final : public Reducer {
 public:
  using Reducer::Reducer;

 private:
  struct Sent {
    Bucket bucket;
    ShardCollectives::WaitForSums wait;
  };

  void send(Bucket& bucket) override;
  bool advance() override;
  std::vector<Bucket*> in_flight() override;

  [[nodiscard]] at::Tensor rows_for(Entry& entry, at::ScalarType dtype) const;
  void start_all_reduce(const Bucket& bucket, const std::vector<Addends>& sums);
  static void finish(const Bucket& bucket, const std::vector<Addends>& sums);
  /// `target` is contiguous.
  static void add_up(const Entry& entry, const Addends& sums, double scale,
                     const at::Tensor& target, bool accumulate);

  std::deque<Sent> scattering_;
  std::deque<Sent> all_reducing_;
};

void HostReducer::send(Bucket& bucket) {
  const at::ScalarType dtype = bucket.kind.reduce_dtype;
  RowSets sets(1);
  int64_t shared_size = 0;
  for (Entry& entry : bucket.entries) {
    if (bucket.kind.int8 || needs_no_packing(entry.split(), dtype)) {
      entry.set = sets.size();
      sets.push_back(rows_for(entry, dtype));
    } else {
      entry.offset = std::exchange(shared_size, shared_size + entry.split().row_size());
    }
  }
  tensor::Pool& pool = *bucket.entries.front().context.pool;
  sets[0] = pool.empty({links_.position.shards, shared_size}, dtype, at::kCPU);
  for (Entry& entry : bucket.entries) {
    const at::Tensor full = std::move(entry.item.gradient);
    if (entry.set != 0) continue;
    const tensor::Split& split = entry.split();
    if (const size_t element = sets[0].element_size();
        full.defined() && full.scalar_type() == dtype && tensor::is_plain_memory(full) &&
        split.can_copy_bytes(at::kCPU, element)) {
      split.copy_bytes(static_cast<std::byte*>(sets[0].mutable_data_ptr()) + entry.offset * element,
                       shared_size, static_cast<const std::byte*>(full.const_data_ptr()),
                       split.row_size(), element);
      continue;
    }
    const at::Tensor rows =
        tensor::reinterpret(sets[0], dtype, {links_.position.shards, entry.split().row_size()},
                            {shared_size, 1}, entry.offset);
    full.defined() ? entry.split().pack(full, rows) : static_cast<void>(rows.zero_());
  }
  auto wait = reduce_scatter(std::move(sets), bucket.kind, pool);
  scattering_.push_back({std::move(bucket), std::move(wait)});
}

/// The gradient itself, if it can be sent as it lies.
at::Tensor HostReducer::rows_for(Entry& entry, at::ScalarType dtype) const {
  const at::Tensor& full = entry.item.gradient;
  const std::array<int64_t, 2> shape = {links_.position.shards, entry.split().row_size()};
  const bool is_even = full.defined() && full.numel() == shape[0] * shape[1];
  if (full.defined() && full.is_contiguous() && full.scalar_type() == dtype && is_even &&
      entry.split().rows_are_contiguous()) {
    return full.view(shape);
  }
  at::Tensor rows = entry.context.pool->empty(shape, dtype, at::kCPU);
  if (!full.defined() || (!is_even && (*entry.context.specs)[entry.item.param].int8_gradients))
    rows.zero_();
  if (full.defined()) entry.split().pack(full, rows);
  return rows;
}

bool HostReducer::advance() {
  for (; !all_reducing_.empty(); all_reducing_.pop_front()) {
    finish(all_reducing_.front().bucket, all_reducing_.front().wait());
  }
  for (; !scattering_.empty(); scattering_.pop_front()) {
    const auto& [bucket, wait] = scattering_.front();
    links_.position.replicas == 1 ? finish(bucket, wait()) : start_all_reduce(bucket, wait());
  }
  return !all_reducing_.empty();
}

std::vector<Reducer::Bucket*> HostReducer::in_flight() {
  std::vector<Bucket*> buckets;
  for (auto* stage : {&scattering_, &all_reducing_}) {
    for (Sent& sent : *stage) buckets.push_back(&sent.bucket);
  }
  return buckets;
}

void HostReducer::add_up(const Entry& entry, const Addends& sums, double scale,
                         const at::Tensor& target, bool accumulate) {
  if (entry.numel == 0) return;
  c10::SmallVector<const std::byte*, 8> sources;
  for (const at::Tensor& term : sums.terms) {
    sources.push_back(static_cast<const std::byte*>(term.const_data_ptr()) +
                      entry.offset * term.element_size());
  }
  tensor::sum({{sources.data(), sources.size()},
               sums.terms[0].scalar_type(),
               static_cast<std::byte*>(target.mutable_data_ptr()),
               target.scalar_type(),
               entry.numel,
               sums.scale * scale,
               accumulate});
}

void HostReducer::start_all_reduce(const Bucket& bucket, const std::vector<Addends>& sums) {
  int64_t size = 0;
  for (const Entry& entry : bucket.entries) size += room_for(entry.numel, bucket.kind);
  tensor::Pool& pool = *bucket.entries.front().context.pool;
  const at::Tensor total =
      pool.empty({all_reduced_size(size, bucket.kind)}, bucket.kind.reduce_dtype, at::kCPU);
  if (bucket.kind.int8) total.zero_();
  Bucket next;
  int64_t offset = 0;
  for (const Entry& entry : bucket.entries) {
    const at::Tensor sum = total.narrow(0, offset, entry.numel);
    add_up(entry, sums[entry.set], bucket.kind.scale, sum, /*accumulate=*/false);
    next.entries.push_back({entry.context, entry.item, 0, offset, entry.numel});
    offset += room_for(entry.numel, bucket.kind);
    if (!entry.item.target.defined()) continue;
    at::Tensor& held_back = *entry.item.held_back;
    if (held_back.defined()) sum.add_(std::exchange(held_back, {}));
    if (bucket.kind.across_replicas) continue;
    held_back = sum.clone();
    if (!entry.item.accumulate) entry.item.target.zero_();
  }
  if (!bucket.kind.across_replicas) return;
  all_reducing_.push_back(
      {std::move(next), after(all_reduce(total, bucket.kind, pool), {{{total}}})});
}

void HostReducer::finish(const Bucket& bucket, const std::vector<Addends>& sums) {
  for (const Entry& entry : bucket.entries) {
    const Reduction::Item& item = entry.item;
    if (item.target.defined())
      add_up(entry, sums[entry.set], bucket.kind.scale, item.target, item.accumulate);
  }
}

}  // namespace

std::unique_ptr<Reducer> make_host_reducer(const Reducer::Links& links) {
  return std::make_unique<HostReducer>(links);
}

}  // namespace shardkit::comm
