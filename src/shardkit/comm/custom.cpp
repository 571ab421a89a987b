#include "shardkit/comm/custom.h"

#include <ATen/ATen.h>

#include <map>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::comm {
namespace {

/// It stays on the current stream, which is the one that the program's code expects.
class CustomGather final : public Gather, private ShardCollectives {
 public:
  CustomGather(AllGatherRows all_gather, CustomContext context, std::vector<at::Tensor> shards)
      : all_gather_(std::move(all_gather)),
        bucket_(context.position, context.device, context.pool, tensor::SideStream(at::kCPU)) {
    bucket_.add(std::make_shared<std::vector<ParamSpec>>(std::move(context.specs)),
                std::move(shards));
  }

  void start() { bucket_.start(*this); }
  void wait() override { bucket_.wait(); }
  std::vector<at::DataPtr> take() override { return bucket_.take(0); }

 private:
  Wait all_gather(RowSets sets) override {
    std::vector<Wait> waits;
    for (const at::Tensor& rows : sets) {
      if (rows.numel() > 0) waits.push_back(all_gather_(rows));
    }
    return [waits = std::move(waits)] {
      for (const Wait& wait : waits) wait();
    };
  }

  WaitForSums reduce_scatter(RowSets /*sets*/, tensor::Pool& /*pool*/) override {
    fail("a gather does not reduce");
  }

  AllGatherRows all_gather_;
  GatherBucket bucket_;
};

}  // namespace

std::unique_ptr<Gather> start_custom_gather(const AllGatherRows& all_gather, CustomContext context,
                                            std::vector<at::Tensor> shards) {
  auto gather = std::make_unique<CustomGather>(all_gather, std::move(context), std::move(shards));
  gather->start();
  return gather;
}

void custom_reduce(const ReduceRows& reduce, const CustomContext& context, Reduction reduction) {
  std::map<at::ScalarType, std::vector<Reduction::Item>> by_dtype;
  for (Reduction::Item& item : reduction.items) {
    by_dtype[context.specs[item.param].reduce_dtype].push_back(std::move(item));
  }
  for (auto& [dtype, items] : by_dtype) {
    std::vector<int64_t> offsets = {0};
    for (const Reduction::Item& item : items) {
      offsets.push_back(offsets.back() + context.specs[item.param].split.row_size());
    }
    const at::Tensor rows =
        context.pool->empty({context.position.shards, offsets.back()}, dtype, context.device)
            .zero_();
    for (size_t i = 0; i < items.size(); ++i) {
      const at::Tensor full = std::move(items[i].gradient);
      if (!full.defined()) continue;
      context.specs[items[i].param].split.pack(full, rows.slice(1, offsets[i], offsets[i + 1]));
    }
    const at::Tensor sums = reduce(rows, reduction.scale);
    for (size_t i = 0; i < items.size(); ++i) {
      const at::Tensor& target = items[i].target;
      if (!target.defined()) continue;
      const at::Tensor sum = sums.narrow(0, offsets[i], target.numel()).view(target.sizes());
      if (target.storage().data() == nullptr)
        tensor::share_memory_of(target, at::empty_like(target));
      items[i].accumulate ? target.add_(sum.to(target.device())) : target.copy_(sum);
    }
  }
}

}  // namespace shardkit::comm
