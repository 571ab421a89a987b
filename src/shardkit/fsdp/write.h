#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "shardkit/base/channel.h"
#include "shardkit/tensor/split.h"

namespace shardkit::fsdp {

/// The elements of an unsharded parameter that a program has changed. Only they reach the shard, so
/// the others are never rounded to the dtype that modules compute with.
class Write {
 public:
  /// Both are contiguous.
  static Write between(const at::Tensor& before, const at::Tensor& after);
  /// The union of all ranks' writes to one parameter, if there are any. All throw if two gave one
  /// element different values. Every rank must call it.
  static std::optional<Write> merge(Channel& channel, const std::string& name,
                                    const std::optional<Write>& mine, at::ScalarType dtype);

  [[nodiscard]] uint64_t fingerprint() const;

  void apply_to_unsharded(const at::Tensor& unsharded) const;
  void apply_to_shard(const at::Tensor& shard, const tensor::Split& split, int part) const;

 private:
  Write(at::Tensor positions, at::Tensor values)
      : positions_(std::move(positions)), values_(std::move(values)) {}

  [[nodiscard]] std::string encode() const;
  static Write decode(std::string_view bytes, at::ScalarType dtype);

  // On the CPU.
  at::Tensor positions_;  ///< In the flattened parameter, ascending.
  at::Tensor values_;
};

}  // namespace shardkit::fsdp
