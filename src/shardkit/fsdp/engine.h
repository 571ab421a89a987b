#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/fsdp/backward_pass.h"
#include "shardkit/fsdp/forward_pass.h"
#include "shardkit/tensor/stream.h"

namespace shardkit::fsdp {

/// Turns the calls of one mesh's units, and autograd's hooks, into passes. It owns the open pass
/// and no unit.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  static std::shared_ptr<Engine> of(comm::MeshState& mesh);
  explicit Engine(const comm::MeshState& mesh);

  // Every rank must call these two.
  std::shared_ptr<ParamGroup> make_group(const comm::MeshState& mesh, const std::string& name,
                                         const ParamList& params, const GroupOptions& options);
  void set_params(const std::shared_ptr<ParamGroup>& group, const ParamList& params);

  /// Gathers the unit. Every rank must make the outermost call; those inside it may differ. It must
  /// be followed by `leave`, or by `unwind` if the module throws.
  std::shared_ptr<Call> enter(Unit& unit, Caller caller = Caller::kForward);
  void leave(const std::shared_ptr<Call>& call, const Outputs& outputs);
  void unwind(const std::shared_ptr<Call>& call) noexcept;
  /// `unwind` for a destructor: the remaining collectives run at the next call.
  void give_up(const std::shared_ptr<Call>& call) noexcept;
  /// Gives up the pass that an exception has left open, and closes it. No unit may be running.
  void recover();

  // For compiled graphs. They have their own copies of the unsharded parameters, so nothing is
  // pinned and the compiler decides when to free them. Tensors are in the order of the groups.

  /// `enter` without a gather. In backward it does nothing, and returns null.
  std::shared_ptr<Call> enter_compiled(Unit& unit, bool with_gradients);
  /// Outside a pass, every rank must call it.
  std::vector<at::Tensor> gather_copies(Unit& unit, bool with_gradients);
  /// Starts a reduction. The gradients may be undefined, and may be overwritten afterwards.
  void reduce_copies(Unit& unit, const std::vector<at::Tensor>& gradients);

  /// Gathers the unit, and keeps it so until `reshard` or the end of its next call. Outside a pass,
  /// every rank must call it.
  void unshard(Unit& unit);
  void reshard(Unit& unit);

  /// Within a backward that has not passed the unit's outputs: gathers it as if it had.
  void gather_for_backward(Unit& unit);
  /// See Unit::finish_backward.
  void finish_backward(Unit& root);
  /// For an optimizer that is about to step some of a group's parameters. It throws if a part of
  /// their gradients is pending. It does not communicate.
  void before_step(ParamGroup& group, const std::vector<size_t>& params);
  /// Between passes, takes what the program has written to unsharded parameters into the shards.
  void keep_writes(ParamGroup& group);
  /// Whether no forward or backward is running. It takes no lock.
  [[nodiscard]] bool is_idle() const { return phase_ == Phase::kIdle || phase_ == Phase::kFailed; }

 private:
  /// Which of `forward_`, `backward_` and `failed_` there is.
  enum class Phase : uint8_t { kIdle, kForward, kBackward, kFailed };

  /// The lock, and the current stream's turn with the units' memory.
  class Turn {
   public:
    explicit Turn(Engine& engine) : lock_(engine.mutex_), streams_(engine.streams_) {
      streams_.begin();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { streams_.end(); }

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    tensor::StreamTurns& streams_;
  };

  [[nodiscard]] PassExecutor& executor() const;
  [[nodiscard]] std::weak_ptr<Unit> root() const;

  std::shared_ptr<Call> begin_call(Unit& unit, bool with_gradients, Caller caller);
  RunningCall& top_call(const Call& call);
  RunningCall pop_call(const Call& call);
  bool watch_outputs(const std::shared_ptr<Call>& call, const Outputs& outputs);

  void open_forward(Unit& root, comm::GatherFor purpose, Caller caller);
  void open_backward(const std::shared_ptr<Unit>& root, ScheduleKey::Kind kind);
  /// Opens a backward for autograd's running task, unless one is open.
  BackwardPass& join_backward(const std::shared_ptr<Unit>& root);
  void before_backward_of(const std::shared_ptr<Call>& call);
  template <typename Pass>
  void close(std::shared_ptr<Pass>& open);
  /// After an exception. It does not communicate.
  void abandon();
  /// Runs the remaining collectives of a pass that failed here.
  void close_failed_pass();

  /// Guards the members below, and the state of every group on this mesh. On a GPU, autograd's
  /// threads take it too. It is recursive since hooks call back into the engine. It comes before
  /// the GIL, so Python must release that first.
  std::recursive_mutex mutex_;
  GroupRegistry registry_;
  tensor::StreamTurns streams_;
  std::atomic<Phase> phase_ = Phase::kIdle;
  std::shared_ptr<ForwardPass> forward_;
  std::shared_ptr<BackwardPass> backward_;
  std::unique_ptr<PassExecutor> failed_;
  /// The calls whose forward is running. In a backward they are being recomputed.
  std::vector<RunningCall> calls_;
  uint64_t clock_ = 0;
};

/// A call that a front has entered. One that is dropped while it is open is given up: Ctrl-C can
/// strike before any `try` does, and a compiled graph has none.
class OpenCall {
 public:
  OpenCall(std::shared_ptr<Unit> unit, std::shared_ptr<Call> call)
      : unit_(std::move(unit)), call_(std::move(call)) {}
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall() {
    if (call_) unit_->engine().give_up(call_);
  }

  // After either, both do nothing.
  void leave(const Outputs& outputs) {
    if (call_) std::exchange(unit_, {})->engine().leave(std::exchange(call_, {}), outputs);
  }
  void unwind() {
    if (call_) std::exchange(unit_, {})->engine().unwind(std::exchange(call_, {}));
  }

 private:
  std::shared_ptr<Unit> unit_;
  std::shared_ptr<Call> call_;
};

}  // namespace shardkit::fsdp
