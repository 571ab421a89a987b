#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/grad_watch.h"
#include "shardkit/fsdp/unsharded_param.h"

namespace shardkit::fsdp {

/// Every part of one parameter's gradient that is not yet in the sharded parameter's `grad`. It is
/// collected at full size, reduced into a shard, and committed when backward ends, once it is known
/// whether any rank had one.
///
/// After a backward without sync the gradient is *pending*. There is then a `grad` too, zeros if
/// need be, so that `zero_grad` can be noticed and takes the pending part with it.
class Gradient {
 public:
  using Hooks = std::vector<std::function<void()>>;

  /// `param` outlives it.
  explicit Gradient(const UnshardedParam& param) : shard_(param.shard()), unsharded_(param) {}
  Gradient(const Gradient&) = delete;
  Gradient& operator=(const Gradient&) = delete;
  ~Gradient() { drop(); }

  void begin_forward();
  /// A frozen parameter stays in reductions until a backward has ended, since a graph may hold it.
  [[nodiscard]] bool is_in_reductions() const { return in_reductions_; }

  [[nodiscard]] bool is_pending() const { return pending_node_ != nullptr; }
  /// What has become of a pending gradient since the last backward.
  [[nodiscard]] GradStatus status() const;
  /// `cleared` is whether any rank's status was so.
  void begin_backward(bool cleared);

  void collect(at::Tensor gradient);
  [[nodiscard]] bool was_collected() const { return progress_ == Progress::kCollected; }
  [[nodiscard]] bool needs_reduce(bool across_replicas);
  /// Hands over what has been collected, and says where the sum is to go.
  comm::Reduction::Item take(tensor::Pool& pool, bool across_replicas);

  /// Ends a backward. `used` is whether any rank collected a gradient in it, and `synced` whether
  /// all that was collected has been reduced. If `grad` is now complete, it appends the hooks that
  /// are to follow.
  void commit(bool used, bool synced, Hooks& hooks);
  /// For a backward that reached the parameter's unit, after `commit`.
  void end_graph(bool used);
  /// Ends a backward that failed.
  void abandon();

 private:
  /// How far this backward has come with it.
  enum class Progress : uint8_t { kUntouched, kSentOnly, kCollected };
  /// Whose memory the unreduced part is. Autograd may have given the same memory to others.
  enum class Local : uint8_t { kNone, kShared, kOwned };
  /// After a reduction that left out the other replicas, the transport may hold its sum back.
  enum class Reduced : uint8_t { kEverywhere, kWithinReplica };

  [[nodiscard]] at::Tensor make_target(tensor::Pool& pool);
  void add_to_grad(const at::Tensor& sum);
  void refuse_steps_on_unsharded();
  void become_pending();
  void drop();

  const ShardedParam& shard_;
  const UnshardedParam& unsharded_;
  bool in_reductions_ = false;
  Progress progress_ = Progress::kUntouched;
  Local local_ = Local::kNone;
  Reduced reduced_ = Reduced::kEverywhere;
  at::Tensor unreduced_;  ///< At full size, in memory order.
  std::shared_ptr<at::Tensor> held_back_ = std::make_shared<at::Tensor>();
  at::Tensor sum_;                     ///< This backward's, unless it goes straight into `grad`.
  const void* last_memory_ = nullptr;  ///< Where the previous sum lay.
  /// If the transport has put it beside other gradients instead.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> shared_memory_;
  /// If the parameter has hooks, its autograd node from forward to backward, so that they run alike
  /// on ranks that skip it.
  NodePtr hooked_node_;
  at::Tensor poisoned_grad_;  ///< See `refuse_steps_on_unsharded`.

  // While it is pending.
  NodePtr pending_node_;
  std::optional<GradWatch> watch_;                    ///< Between backwards.
  GradStatus known_status_ = GradStatus::kUnchanged;  ///< What the watch can no longer tell.
};

}  // namespace shardkit::fsdp
