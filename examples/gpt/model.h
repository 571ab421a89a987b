#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <optional>

#include "shardkit/shardkit.h"

namespace gpt {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 256;  ///< A token is a byte.

struct Config {
  int64_t layers = 3;
  int64_t width = 96;
  int64_t heads = 4;
  int64_t context = 64;
};

/// A pre-norm transformer block. It knows nothing of sharding.
class BlockImpl : public nn::Module {
 public:
  explicit BlockImpl(const Config& config)
      : heads_(config.heads),
        attention_norm_(
            register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({config.width})))),
        qkv_(register_module("qkv", nn::Linear(config.width, 3 * config.width))),
        mix_(register_module("mix", nn::Linear(config.width, config.width))),
        mlp_norm_(register_module("mlp_norm", nn::LayerNorm(nn::LayerNormOptions({config.width})))),
        up_(register_module("up", nn::Linear(config.width, 4 * config.width))),
        down_(register_module("down", nn::Linear(4 * config.width, config.width))) {}

  torch::Tensor forward(torch::Tensor x) {
    x = x + attend(attention_norm_(x));
    return x + down_(torch::gelu(up_(mlp_norm_(x))));
  }

 private:
  torch::Tensor attend(const torch::Tensor& x) {
    // Each of the three is [batch, head, token, channel].
    const auto qkv = qkv_(x).unflatten(-1, {3, heads_, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {},
                                                              /*dropout_p=*/0, /*is_causal=*/true);
    return mix_(attended.transpose(1, 2).flatten(2));
  }

  int64_t heads_;
  nn::LayerNorm attention_norm_;
  nn::Linear qkv_;
  nn::Linear mix_;
  nn::LayerNorm mlp_norm_;
  nn::Linear up_;
  nn::Linear down_;
};
TORCH_MODULE(Block);

class GptImpl : public nn::Module {
 public:
  /// With a mesh, each block is sharded as it is made, so no rank ever holds the whole model.
  GptImpl(const Config& config, const std::optional<shardkit::Mesh>& mesh,
          const shardkit::ShardOptions& options = {})
      : bytes_(register_module("bytes", nn::Embedding(kVocabulary, config.width))),
        positions_(register_module("positions", nn::Embedding(config.context, config.width))),
        blocks_(register_module("blocks", nn::Sequential())),
        norm_(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({config.width})))),
        head_(register_module("head", nn::Linear(config.width, kVocabulary))) {
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      if (mesh) {
        blocks_->push_back(shardkit::fully_shard(Block(config), *mesh, options));
      } else {
        blocks_->push_back(Block(config));
      }
    }
  }

  /// From bytes [batch, token] to the logits of the bytes that follow them.
  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto x = bytes_(tokens) + positions_(torch::arange(tokens.size(1), tokens.options()));
    return head_(norm_(blocks_->forward(x)));
  }

 private:
  nn::Embedding bytes_;
  nn::Embedding positions_;
  nn::Sequential blocks_;
  nn::LayerNorm norm_;
  nn::Linear head_;
};
TORCH_MODULE(Gpt);

/// The mean loss of predicting each byte of `windows`, [batch, token], from those before it.
template <typename Model>
torch::Tensor next_byte_loss(Model& model, const torch::Tensor& windows) {
  const torch::Tensor logits = model(windows.slice(1, 0, -1));
  return nn::functional::cross_entropy(logits.flatten(0, 1), windows.slice(1, 1).flatten());
}

}  // namespace gpt
