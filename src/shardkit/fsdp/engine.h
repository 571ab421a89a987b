#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/fsdp/traffic.h"
#include "shardkit/fsdp/unit.h"

namespace shardkit::fsdp {

/// One call of a unit. The graph that the call builds keeps it for backward.
struct Call {
  std::weak_ptr<Unit> unit;
  std::weak_ptr<Unit> root;
  // On the engine's clock. The calls inside this one lie between the two.
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t first_node = 0;  ///< Autograd's sequence number at the beginning.

  struct Use {
    std::weak_ptr<Group> group;
    /// It was the first call in its forward to use the group. That one is the last in backward, and
    /// so the one to reduce.
    bool first = false;
    /// An earlier forward had left the wholes in view, and its loss may have used them.
    bool shown_before = false;
  };
  std::vector<Use> uses;
};

/// What a front found in the result of a call.
struct Outputs {
  std::vector<at::Tensor> tensors;
  bool may_hide_more = false;  ///< It holds something that the front cannot look into.
  bool stay_gathered = false;  ///< Another module of the unit is about to be called.
};

/// Decides when the units of one mesh gather, release and reduce. It owns no unit.
///
/// Forward is told to it by `enter` and `leave`. Of backward it learns from a hook on each call's
/// outputs. Autograd runs nodes in the reverse order of their making, so when that hook fires, all
/// calls that began after this one ended are done. Were that ever wrong, a released weight would
/// throw and a late gradient would be reduced at the end, so no gradient is lost.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  static std::shared_ptr<Engine> of(comm::MeshState& mesh);
  explicit Engine(const comm::MeshState& mesh);

  /// Every rank must call it.
  std::shared_ptr<Group> make_group(const std::string& name, std::vector<ParamInit> params,
                                    const GroupOptions& options);
  /// The same.
  void set_params(const std::shared_ptr<Group>& group, std::vector<ParamInit> params);

  /// Gathers the unit. Every rank must make the outermost call; those inside it may differ. It must
  /// be followed by `leave`, or by `unwind` if the module throws.
  std::shared_ptr<Call> enter(Unit& unit, Caller caller = Caller::kForward);
  void leave(const std::shared_ptr<Call>& call, const Outputs& outputs);
  void unwind(const std::shared_ptr<Call>& call) noexcept;
  /// `unwind` for a destructor: the other ranks are served at the next call.
  void give_up(const std::shared_ptr<Call>& call) noexcept;

  /// Gives up the pass that an exception has left open, and closes it. No unit may be running.
  void recover();

  // For compiled graphs. Wholes and gradients are in the order of the unit's groups.

  /// `enter` without a gather. In backward it does nothing, and returns null.
  std::shared_ptr<Call> enter_compiled(Unit& unit, bool with_gradients);
  /// Wholes in memory that is the caller's. Outside a pass, every rank must call it.
  std::vector<at::Tensor> gather_copies(Unit& unit, bool with_gradients);
  /// Starts a reduction. The gradients may be undefined, and may be overwritten afterwards.
  void reduce_copies(Unit& unit, const std::vector<at::Tensor>& gradients);

  /// Gathers the unit, and keeps it so until `reshard` or the end of its next call. Outside a pass,
  /// every rank must call it.
  void unshard(Unit& unit);
  void reshard(Unit& unit);

  /// See Unit::finish_backward.
  void finish_backward(Unit& root);
  /// For an optimizer that is about to step some of a group's parameters. It throws if a part of
  /// their gradients is pending. It does not communicate.
  void before_step(Group& group, const std::vector<size_t>& params);
  /// Between passes, takes what the program has written to the group's wholes into its shards.
  void keep_writes(Group& group);
  /// Whether no forward or backward is running.
  [[nodiscard]] bool is_idle() const { return phase_ == Phase::kIdle || phase_ == Phase::kFailed; }

 private:
  using Groups = std::vector<std::shared_ptr<Group>>;

  /// The mark that says that the pass failed on some rank.
  static constexpr size_t kFailedMark = 0;

  /// A group whose wholes the modules show after its call, until the forward closes.
  struct Staying {
    std::shared_ptr<Group> group;
    bool shown = false;   ///< After that too, as attributes.
    bool needed = false;  ///< They are not to be freed, shown or not.
  };

  struct Running {
    std::shared_ptr<Call> call;
    std::shared_ptr<Unit> unit;
    Groups groups;
    int task = -1;  ///< In backward, autograd's graph task.
  };

  enum class Phase : uint8_t { kIdle, kForward, kBackward, kFailed };

  // engine.cpp
  void open(const Traffic::Opening& opening);
  std::shared_ptr<Call> begin_call(Unit& unit, bool with_gradients, Caller caller);
  std::shared_ptr<const Group::Collect> collector_for(const std::weak_ptr<Unit>& root);
  void pin(Running& running, bool with_gradients);
  bool watch_outputs(const std::shared_ptr<Call>& call, const Outputs& outputs);
  Running& top_call(const Call& call);
  Running pop_call(const Call& call);
  [[nodiscard]] Groups living_groups();

  // engine_forward.cpp
  [[nodiscard]] uint64_t random_state() const;
  void open_forward(Unit& root, comm::GatherFor purpose, Caller caller);
  void prepare_forward(const Groups& groups, const Marks& marks);
  void admit(Unit& unit, Caller caller);
  void decide_on_staying(const Running& running, const Outputs& outputs, bool needed);
  void end_staying();
  void close_forward();
  static void mark_writes(const Groups& groups, Marks& marks);
  static void merge_writes(const Groups& groups, const Marks& marks);

  // engine_backward.cpp
  void join_backward(const std::shared_ptr<Unit>& root);
  void open_backward(const std::shared_ptr<Unit>& root, Unit::Course::Kind kind);
  void before_backward_of(const std::shared_ptr<Call>& call);
  void finish_calls(const std::function<bool(const Running&)>& is_done);
  static void rest_after_backward(Group& group);
  void release_lingering();
  void close_backward();
  /// Puts the modules back in order after an exception. It does not communicate.
  void abandon_backward();
  /// Serves the ranks that got further in a pass that failed here.
  void close_failed_pass();

  // engine_compiled.cpp
  void join_compiled_backward(Unit& unit);

  std::recursive_mutex mutex_;
  Group::Site site_;  ///< Without the pool, which the groups own.
  std::weak_ptr<tensor::Pool> pool_;
  std::map<uint32_t, std::weak_ptr<Group>> groups_;
  uint32_t next_group_ = 0;
  size_t next_mark_ = kFailedMark + 1;
  uint64_t random_state_when_sharded_ = 0;

  Phase phase_ = Phase::kIdle;
  uint64_t pass_number_ = 0;
  uint64_t clock_ = 0;
  std::unique_ptr<Traffic> traffic_;
  std::weak_ptr<Unit> root_;
  std::vector<Running> forward_stack_;
  bool forward_has_gradients_ = false;
  std::map<uint32_t, Staying> staying_;
  /// Groups that showed their wholes as attributes when this forward opened.
  std::set<uint32_t> shown_before_;
  std::vector<Running> in_backward_;
  std::vector<int> tasks_;  ///< The outermost graph task, and those nested in it.
  /// Groups whose forward has just been recomputed, and whose backward may come next.
  Groups lingering_;
};

}  // namespace shardkit::fsdp
