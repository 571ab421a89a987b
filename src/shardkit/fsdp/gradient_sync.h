#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/fsdp/gradient.h"
#include "shardkit/fsdp/unsharded_params.h"

namespace shardkit::fsdp {

/// Bits that ranks OR together when a pass opens or closes. Each unit has a range of them.
using PassFlags = std::vector<bool>;

/// Owns every part of a unit's gradients that is not yet in `grad`. It has a flag for each
/// parameter: when a backward opens, that the user cleared it, and when it closes, that it was
/// used.
class GradientSync {
 public:
  /// What the user may change between passes.
  struct Settings {
    bool sync = true;
    bool across_replicas = true;
    bool zeros_for_unused = false;
    std::optional<double> divide_factor;  ///< By default, the number of ranks.
  };

  /// Both outlive it.
  GradientSync(const ShardStore& shards, const UnshardedParams& unsharded)
      : shards_(shards), unsharded_(unsharded) {}

  /// Call it after UnshardedParams::set_params.
  void set_params(const ParamList& list, size_t first_flag);
  /// Graphs refer to it weakly.
  [[nodiscard]] const std::shared_ptr<Gradient>& operator[](size_t i) const { return parts_.at(i); }

  /// Adds to `signature` what must be the same on all ranks.
  void begin_forward(std::string& signature);

  [[nodiscard]] bool has_pending() const;
  /// Throws if a part of one of these gradients is still pending.
  void check_synced(const std::vector<size_t>& params) const;
  /// Flags the pending gradients that the user has cleared. It throws if one cannot be completed.
  void flag_cleared(PassFlags& flags) const;
  void begin_backward(const PassFlags& cleared);

  /// For a gradient whose memory the caller will reuse.
  void collect_copy(size_t param, const at::Tensor& gradient);
  [[nodiscard]] bool reduces_across_replicas() const;
  [[nodiscard]] bool has_collected_all() const;
  [[nodiscard]] bool needs_reduce();
  /// Without `contribute`, this rank sends zeros and keeps nothing. Returns the bytes that it
  /// sends.
  int64_t start_reduce(bool across_replicas, bool contribute);

  void flag_used(PassFlags& flags) const;
  /// For a unit in a model whose backward has run: flags what is to get zeros if it is unused.
  void flag_zeros_for_unused(PassFlags& flags) const;
  /// Ends a backward, and appends the hooks that follow complete gradients. Returns whether any
  /// rank had a gradient for the unit.
  bool commit(const PassFlags& used, Gradient::Hooks& hooks);
  void abandon();

  Settings settings;

 private:
  /// As the last backward left it. In a steady step this saves looking at each gradient.
  enum class State : uint8_t { kSynced, kMayBePending };

  const ShardStore& shards_;
  const UnshardedParams& unsharded_;
  std::vector<std::shared_ptr<Gradient>> parts_;
  size_t first_flag_ = 0;
  State state_ = State::kSynced;
};

}  // namespace shardkit::fsdp
