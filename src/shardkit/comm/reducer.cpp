#include "shardkit/comm/reducer.h"

#include <algorithm>
#include <utility>

namespace shardkit::comm {

void Reducer::add(const Context& context, Reduction reduction) {
  last_bytes_ = 0;
  for (Reduction::Item& item : reduction.items) {
    const ParamSpec& spec = (*context.specs)[item.param];
    const Kind kind{spec.reduce_dtype,         spec.dtype,         context.home, reduction.scale,
                    reduction.across_replicas, spec.int8_gradients};
    auto bucket = std::ranges::find(filling_, kind, &Bucket::kind);
    if (bucket == filling_.end()) bucket = filling_.insert(bucket, {kind});
    bucket->entries.push_back({.context = context,
                               .item = std::move(item),
                               .numel = spec.split.numel(links_.position.shard())});
    last_bytes_ += layout::numel(spec.split.shape()) * c10::elementSize(spec.compute_dtype);
  }
  filling_bytes_ += last_bytes_;
}

void Reducer::send_if_full(int64_t bucket_bytes) {
  if (filling_bytes_ + last_bytes_ > bucket_bytes) send_filling();
}

void Reducer::wait_for_reductions() {
  send_filling();
  while (advance()) {
  }
  complete();
}

void Reducer::forget_targets() {
  std::vector<Bucket*> buckets = in_flight();
  for (Bucket& bucket : filling_) buckets.push_back(&bucket);
  for (Bucket* bucket : buckets) {
    for (Entry& entry : bucket->entries) entry.item.target = at::Tensor();
  }
}

int64_t Reducer::all_reduced_size(int64_t count, const Kind& kind) const {
  const int replicas = links_.position.replicas;
  return kind.int8 ? replicas * room_for((count + replicas - 1) / replicas, kind) : count;
}

ShardCollectives::WaitForSums Reducer::reduce_scatter(RowSets sets, const Kind& kind,
                                                      tensor::Pool& pool) const {
  return kind.int8 && links_.position.replicas == 1
             ? links_.within_replica.reduce_scatter_int8(std::move(sets), pool)
             : links_.within_replica.reduce_scatter(std::move(sets), pool);
}

ShardCollectives::Wait Reducer::all_reduce(const at::Tensor& values, const Kind& kind,
                                           tensor::Pool& pool) const {
  if (values.numel() == 0 || links_.position.replicas == 1) return [] {};
  return kind.int8 ? links_.across_replicas.all_reduce_int8(values, pool)
                   : links_.across_replicas.all_reduce(values);
}

void Reducer::send_filling() {
  if (filling_.empty()) return;
  // Only once for these buckets, though sending them may have to be tried again.
  if (!advanced_) advance();
  advanced_ = true;
  for (; !filling_.empty(); filling_.pop_front()) send(filling_.front());
  filling_bytes_ = 0;
  advanced_ = false;
}

}  // namespace shardkit::comm
