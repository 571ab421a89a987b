#pragma once

#include "twins.h"

namespace shardkit::testing {

/// `even` and `odd` travel in their own memory, with and without padding. Two of these fill a
/// bucket.
struct LargeBlockImpl : torch::nn::Module {
  LargeBlockImpl()
      : up(register_module("up", torch::nn::Linear(kWidth, 600))),
        even(register_module("even", torch::nn::Linear(600, 900))),
        odd(register_module("odd", torch::nn::Linear(900, 601))),
        down(register_module("down", torch::nn::Linear(601, kWidth))) {}

  at::Tensor forward(const at::Tensor& x) { return x + down(odd(even(up(x).tanh()).tanh())); }

  torch::nn::Linear up, even, odd, down;
};
TORCH_MODULE(LargeBlock);

/// On odd steps, rank 1 skips a large block.
struct MixedNetImpl : torch::nn::Module {
  explicit MixedNetImpl(const Sharder& shard) {
    for (int i = 0; i < 6; ++i) {
      blocks.push_back(i % 2 == 0 ? shard(LargeBlock()) : shard(Block()));
      register_module("block" + std::to_string(i), blocks.back().ptr());
    }
  }

  at::Tensor forward(at::Tensor x, int rank, int step) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (i != 2 || rank != 1 || step % 2 == 0) x = blocks[i].forward(x);
    }
    return x * 0.1;
  }

  std::vector<torch::nn::AnyModule> blocks;
};

}  // namespace shardkit::testing
