#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "shardkit/checkpoint/saver.h"
#include "shardkit/checkpoint/staging.h"
#include "shardkit/store/local/lineage.h"
#include "shardkit/store/local/recover.h"
#include "shardkit/store/step_keeper.h"

namespace shardkit::checkpoint {

/// A manager's snapshots. Every rank must make the calls that are not const.
///
/// Each rank has two slots on its own host and two on the next. One of each pair holds the snapshot
/// that is *confirmed*, which all ranks know to be sealed on both hosts. The others take the next,
/// again and again until that is confirmed in turn. So a whole snapshot survives at every moment.
class Snapshotter {
 public:
  using Tell = std::function<void(const std::string& warning)>;

  Snapshotter(const std::string& local, std::string root, std::shared_ptr<store::StepKeeper> keeper,
              Mesh mesh, Tell tell);
  Snapshotter(const Snapshotter&) = delete;
  Snapshotter& operator=(const Snapshotter&) = delete;
  ~Snapshotter();

  [[nodiscard]] const store::local::Hosts& hosts() const;

  /// With `may_differ`, as in `Staging::take`. It throws only for a state that cannot be described,
  /// or a rank that is lost.
  void take(const State& state, int64_t step, bool may_differ);
  /// Waits a bounded time for the last snapshot. False if it is still under way.
  bool settle();
  void clear();

  store::local::Recovered recover();
  /// The run goes on from this step, and from that snapshot if it has a label.
  void resumed(std::optional<int64_t> step, const store::local::Recovered& snapshot);

  struct ForSave {
    store::local::Lineage lineage;               ///< To be written once the step is committed.
    std::shared_ptr<const StagedCopies> copies;  ///< The last snapshot's, if that is of this step.
  };
  ForSave begin_save(int64_t step);

 private:
  struct Shared;

  /// Before a save or a snapshot, so that no snapshot of another history can be taken for a later
  /// one.
  void enter_step(int64_t step);
  /// Once a snapshot stands, the steps in the root that are of another history no longer count.
  void leave_behind();
  void write_lineage(const std::function<void(io::FileSystem&)>& first = {});
  /// Returns why there is no room, if there is none on this rank.
  std::string stage(const State& state, bool may_differ);
  void report_loss(int64_t step, const std::string& reason);

  std::string root_;
  std::shared_ptr<store::StepKeeper> keeper_;
  Mesh mesh_;
  Tell tell_;
  std::shared_ptr<Shared>
      shared_;  ///< With the thread of a snapshot, and a save that copies from it.
  store::local::Lineage lineage_;

  store::local::Label last_;          ///< Its attempt is 0 until the lineage has been written.
  std::optional<int64_t> last_step_;  ///< That was resumed, saved or copied.
  uint64_t confirmed_ = 0;
  std::shared_ptr<SaveJob> job_;
  std::chrono::steady_clock::time_point deadline_;
  std::shared_ptr<const StagedCopies> copies_;
  bool has_left_behind_ = false;  ///< See `StepKeeper::leave_behind`.
  bool has_unused_slots_ = true;
  uint64_t losses_ = 0;  ///< In a row.
  pid_t process_;
};

}  // namespace shardkit::checkpoint
