#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardkit/fsdp/group.h"
#include "shardkit/schedule/pass.h"

namespace shardkit::fsdp {

/// The communication of one forward or backward, from the agreement that opens it to the one that
/// closes it. It carries out a schedule::Pass on groups.
class Traffic final : private schedule::Performer {
 public:
  using FindGroup = std::function<std::shared_ptr<Group>(uint32_t id)>;

  /// What this rank tells the others to open the pass.
  struct Report {
    // The same on every rank.
    std::string signature;
    std::string writes;  ///< See Group::take_write_record.

    Marks marks;
    std::string problem;  ///< If any rank has one, all throw.

    /// Runs `work`, and keeps what it throws as the problem.
    void noting_problems(const Channel& channel, const std::function<void()>& work);
  };

  struct Opening {
    std::string operation;
    comm::GatherFor purpose = comm::GatherFor::kForward;
    int prefetch = 1;
    std::shared_ptr<schedule::Script> script;  ///< Followed, and at the close brought up to date.
    Report report;
    /// Gets the union of the reports' marks, before any gather starts.
    std::function<void(const Marks&)> prepare;
  };

  /// Every rank must call it.
  Traffic(const Opening& opening, Channel& channel, comm::Transport& transport,
          FindGroup find_group);

  /// For a call: the wholes follow what the program has done to the shards within the pass.
  void gather_current(Group& group);
  /// For the backward of a call. Wholes that have stayed gathered will do.
  void gather(Group& group);
  /// The same into memory that is the caller's. The group stays as it is.
  std::vector<at::Tensor> gather_copies(Group& group);
  void reduce(Group& group);
  /// For a group whose shards were not looked at when the pass opened.
  void distrust_gathers_of(const Group& group) { uses_[group.id()].void_gathers = true; }

  /// Returns the union of the ranks' marks. The reductions are complete. If it runs out of memory,
  /// it can be abandoned and closed again.
  Marks close(Marks marks);

  /// From now on this rank only takes part, with zeros. It does not communicate.
  void abandon();
  /// Whether there is nothing left to close: it is closed, or the ranks have lost step.
  [[nodiscard]] bool is_over() const { return over_; }

 private:
  /// How this rank has used a group in the pass.
  struct Use {
    bool called = false;
    bool edited = false;        ///< Its shards, before a call.
    bool void_gathers = false;  ///< Those that began early may have missed an edit.
    bool aware = false;         ///< It has gathered afresh,
    bool current = false;       ///< and the group still holds that.
  };

  int64_t bytes_of(uint32_t group) override { return retain(group)->whole_bytes(); }
  void start(size_t line, schedule::Op op) override;
  void send_gathers() override;
  void reach(size_t line, schedule::Op op, bool wanted) override;
  void settle() override;

  /// Keeps the group alive until the close. Null if it is gone.
  Group* retain(uint32_t id);
  [[nodiscard]] bool must_gather_afresh(Group& group);
  /// Waits for it.
  std::unique_ptr<comm::Gather> obtain(Group& group, comm::GatherFor local_purpose, bool afresh);
  void fill(Group& group, bool afresh);
  void start_afresh(size_t line, Group& group);
  void need(schedule::Op op);
  template <typename Action>
  auto ending_on_error(const Action& action);

  Channel& channel_;
  comm::Transport& transport_;
  FindGroup find_group_;
  comm::GatherFor purpose_;
  std::shared_ptr<schedule::Script> script_;
  std::unordered_map<uint32_t, std::shared_ptr<Group>> groups_;
  std::unordered_map<size_t, std::unique_ptr<comm::Gather>> gathers_;
  std::unordered_map<uint32_t, Use> uses_;
  std::unique_ptr<comm::Gather> reached_;  ///< The gather that was just wanted.
  Group* last_reduced_ = nullptr;
  bool abandoned_ = false;
  bool over_ = false;
  std::optional<schedule::Pass> pass_;
};

}  // namespace shardkit::fsdp
