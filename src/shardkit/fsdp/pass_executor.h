#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardkit/fsdp/group_registry.h"
#include "shardkit/fsdp/pass_header.h"
#include "shardkit/schedule/pass.h"

namespace shardkit::fsdp {

/// The communication of one forward or backward, from the agreement that opens it to the one that
/// closes it. It carries out the ops of a schedule::Pass on groups.
///
/// A call that runs out of memory can be made again. Any other error ends the pass.
class PassExecutor final : private schedule::Executor {
 public:
  /// Agrees on the header, and calls `prepare` with the union of its flags before any gather
  /// starts. `schedule` is followed, and at the close brought up to date; it may be null. Every
  /// rank must call it.
  PassExecutor(const GroupRegistry& registry, const std::string& operation, PassHeader header,
               std::shared_ptr<schedule::Schedule> schedule,
               const std::function<void(const PassFlags&)>& prepare);

  /// For a call: the result has what the program has done to the shards within the pass.
  void gather_current(ParamGroup& group);
  /// For the backward of a call. Parameters that have stayed gathered will do.
  void gather(ParamGroup& group);
  /// The same into memory that is the caller's. The group stays as it is.
  std::vector<at::Tensor> gather_copies(ParamGroup& group);
  void reduce(ParamGroup& group);
  /// For a group whose shards were not looked at when the pass opened.
  void invalidate_prefetches(const ParamGroup& group) {
    uses_[group.id()].gathers = Gathers::kStale;
  }

  void wait_for_reductions() override;

  /// Returns the union of the ranks' flags. The reductions are complete.
  PassFlags close(PassFlags flags);
  /// From now on this rank only takes part, with zeros. It does not communicate.
  void abandon();
  /// Whether there is nothing left to close: it is closed, or the ranks have lost step.
  [[nodiscard]] bool is_over() const { return state_ == State::kOver; }

 private:
  enum class State : uint8_t { kRunning, kAbandoned, kOver };

  enum class Gathers : uint8_t {
    kValid,
    kStale,       ///< Those that began early may have missed an edit of the shards.
    kRegathered,  ///< The same, but the group has since been gathered again.
  };

  /// How this rank has used a group in the pass.
  struct Use {
    std::shared_ptr<ParamGroup> group;  ///< If an op concerns it, it lives until the close.
    Gathers gathers = Gathers::kValid;
    bool called = false;
    bool called_after_edit = false;
    bool asked_for_regather = false;
  };

  int64_t bytes_of(uint32_t group) override { return retain(group)->unsharded.bytes(); }
  void start(size_t line, schedule::Op op) override;
  void send_gathers() override;
  void reach(size_t line, schedule::Op op, bool wanted) override;
  [[nodiscard]] bool can_retry(const std::exception& error) const override;

  /// Null if the group is gone.
  ParamGroup* retain(uint32_t id);
  [[nodiscard]] bool must_regather(ParamGroup& group);
  /// Waits for it.
  std::unique_ptr<comm::Gather> obtain(ParamGroup& group, comm::GatherFor local_purpose,
                                       bool regather);
  void fill(ParamGroup& group, bool regather);
  /// A rank that sends through shared memory needs its peers to keep reading. So those reductions
  /// must end before this rank may block on anything but `next`, which may be null.
  void drain_shared_memory(const comm::Transport* next);
  /// Before an op on the group starts, or is waited for.
  void turn_to(const ParamGroup& group);
  void start_regather(size_t line, ParamGroup& group);
  void need(schedule::Op op, const ParamGroup& group);
  template <typename Action>
  auto ending_on_error(const Action& action);

  const GroupRegistry& registry_;
  Channel& channel_;
  const Transports& transports_;
  comm::GatherFor purpose_ = comm::GatherFor::kForward;
  int64_t bucket_bytes_ = 0;
  State state_ = State::kRunning;
  std::shared_ptr<schedule::Schedule> schedule_;
  std::unordered_map<uint32_t, Use> uses_;
  std::unordered_map<size_t, std::unique_ptr<comm::Gather>> in_flight_;  ///< By line.
  std::unique_ptr<comm::Gather> reached_;  ///< The gather that was just wanted.
  ParamGroup* last_reduced_ = nullptr;
  std::optional<schedule::Pass> pass_;
};

}  // namespace shardkit::fsdp
