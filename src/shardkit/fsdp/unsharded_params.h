#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/fsdp/shard_store.h"
#include "shardkit/fsdp/unsharded_param.h"

namespace shardkit::fsdp {

/// Owns a unit's full-size tensors, and knows who needs them. A gather in flight belongs to the
/// pass that started it.
class UnshardedParams {
 public:
  /// `shards` outlives it.
  explicit UnshardedParams(ShardStore& shards) : shards_(shards) {}

  /// Call it after ShardStore::set_params.
  void set_params(const ParamList& list);
  /// For new specs in the store.
  void make_tensors();

  [[nodiscard]] UnshardedParam& operator[](size_t param) const { return *params_.at(param); }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  /// What a gather receives from other ranks.
  [[nodiscard]] int64_t foreign_bytes() const { return foreign_bytes_; }
  [[nodiscard]] bool is_aliased_by(const at::Tensor& tensor) const;

  // Memory.

  [[nodiscard]] bool is_gathered() const { return state_ == State::kGathered; }
  /// Whether they serve the next forward too, unless a shard changes before it.
  [[nodiscard]] bool is_kept() const;
  void fill(comm::Gather& gather);
  /// Tensors that are the caller's: the gather's, or with none, clones.
  [[nodiscard]] std::vector<at::Tensor> copies(comm::Gather* gather) const;
  /// Frees them unless somebody needs them. One that was written to remains.
  void release();
  /// Frees them in any case.
  void drop();
  /// Compares them with the shards: with all, or with those that may have been edited unseen.
  [[nodiscard]] bool differ_from_shards(bool all) const;

  // Who needs them. The modules show them meanwhile.

  /// For a call of the unit, or its backward. Pins nest.
  void pin(bool with_gradients);
  void unpin();
  /// For the user's `unshard`.
  void hold();
  void end_hold();
  [[nodiscard]] bool is_held() const { return hold_ == Hold::kHeld; }
  /// What the modules show between calls, as FSDP2's do if the unit has not been resharded.
  [[nodiscard]] View resting_view() const { return resting_view_; }
  void set_resting_view(View view);
  void update_view();
  /// When any backward ends, no compiled graph is running.
  void update_view_after_backward();
  /// Whether the modules show this one as an attribute, and nothing has outdated it.
  bool shows_attribute(size_t param);
  void sync_requires_grad();

  // Writes to them, which belong in the shards.

  /// Whether this rank has any. It throws if one changed a shape.
  bool find_writes();
  /// Before shards are published within a pass, which changes what writes are compared with.
  void notice_writes();
  /// Takes all ranks' writes into both forms. Every rank must call it.
  void merge_writes();
  /// The same outside a pass, where this rank can take only its own rows. The next forward makes
  /// sure that all wrote the same.
  void apply_local_writes();
  /// Names the parameters that `apply_local_writes` has seen since the last call, with their
  /// values.
  std::string take_write_record() { return std::exchange(write_record_, {}); }
  /// When a pass opens: writes that are there already are not that pass's to undo.
  void note_earlier_writes();
  /// For a pass that failed.
  void undo_writes_of_pass() {
    if (!written_before_pass_) discard_writes();
  }
  void discard_writes();

  bool reshard_after_backward = true;
  bool kept_by_budget = false;  ///< `set_memory_budget` chose it to stay gathered for backward.

 private:
  enum class State : uint8_t {
    kReleased,
    kPartlyReleased,  ///< Not gathered, but some may have a write or an autograd node.
    kGathered,
  };
  /// A hold lasts from the user's `unshard` to `reshard` or the next call. kEnded has the modules
  /// updated once more, since a compiled graph may put the unsharded parameters back into them.
  enum class Hold : uint8_t { kNone, kHeld, kEnded };

  void connect_gradients(bool with_gradients);
  void take_assigned_data();
  void refuse_write_if_compressed(const ShardedParam& shard);
  void reset(UnshardedParam& param, const std::optional<Write>& write) const;

  ShardStore& shards_;
  std::vector<std::unique_ptr<UnshardedParam>> params_;
  int64_t bytes_ = 0;
  int64_t foreign_bytes_ = 0;
  State state_ = State::kReleased;
  int pins_ = 0;
  Hold hold_ = Hold::kNone;
  View resting_view_ = View::kSharded;
  View view_ = View::kSharded;
  std::string reshaped_;  ///< The full name of a parameter that `.data` gave another shape.
  std::string write_record_;
  bool written_before_pass_ = false;
};

}  // namespace shardkit::fsdp
