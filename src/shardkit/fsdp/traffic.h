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

  struct Opening {
    std::string operation;
    comm::GatherFor purpose = comm::GatherFor::kForward;
    int prefetch = 1;
    std::shared_ptr<schedule::Script> script;  ///< Followed, and at the close brought up to date.
    /// Their leaves are looked at, and adopted if the user has replaced them.
    std::vector<std::shared_ptr<Group>> inspected;
  };

  /// Every rank must call it.
  Traffic(Opening opening, Channel& channel, comm::Transport& transport, FindGroup find_group);

  void gather(Group& group);
  /// The same into memory that is the caller's. The group stays as it is.
  std::vector<at::Tensor> gather_copies(Group& group);
  void reduce(Group& group);

  /// Returns the union of the ranks' marks. The reductions are complete. If it runs out of memory,
  /// it can be abandoned and closed again.
  std::vector<bool> close(const std::vector<bool>& marks);

  /// From now on this rank only takes part, with zeros. It does not communicate.
  void abandon();
  /// Whether there is nothing left to close: it is closed, or the ranks have lost step.
  [[nodiscard]] bool is_over() const { return over_; }

 private:
  int64_t bytes_of(uint32_t group) override { return retain(group)->whole_bytes(); }
  void start(size_t line, schedule::Op op) override;
  void send_gathers() override;
  void reach(size_t line, schedule::Op op, bool wanted) override;
  void settle() override;

  /// Keeps the group alive until the close. Null if it is gone.
  Group* retain(uint32_t id);
  void adopt(const Opening& opening, const std::string& stale);
  /// Waits for it.
  std::unique_ptr<comm::Gather> obtain(Group& group, comm::GatherFor local_purpose);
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
  std::unique_ptr<comm::Gather> reached_;  ///< The gather that was just wanted.
  Group* last_reduced_ = nullptr;
  bool abandoned_ = false;
  bool over_ = false;
  std::optional<schedule::Pass> pass_;
};

}  // namespace shardkit::fsdp
