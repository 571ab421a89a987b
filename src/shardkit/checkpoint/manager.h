#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint/checkpoint.h"

namespace shardkit::checkpoint {

struct ManagerOptions {
  int keep_last = 3;
  /// Kept as well: the best steps by `metric`, a name among the metrics given to `save`.
  int keep_best = 0;
  std::string metric;
  bool higher_is_better = false;
  /// `save` returns once the state has been copied, as `async_save` does.
  bool background = false;
  /// While the manager lives, SIGTERM does not end the process: `save_if_terminated` reports it.
  bool catch_sigterm = false;
  std::function<void(const std::string& warning)> warn;
  Format format = Format::kShardkit;  ///< As in `Options`.
  /// A step shares with the one before it the files of tensors that did not change. Not for kDcp.
  bool incremental = false;
  /// For `snapshot`: a folder on each host itself, in memory or on its disk.
  std::string local;
};

/// A run's numbered checkpoints, `root`/step-N. Every rank must make the calls that are not const,
/// in the same order, and the constructor, which clears away what interrupted saves left. Copies
/// are one manager.
class Manager {
 public:
  using Metrics = std::map<std::string, double>;

  Manager(const std::string& root, Mesh mesh, ManagerOptions options = {});

  /// Loads the newest step whose every byte verifies, and warns of each newer one. Returns nothing
  /// if no step was ever committed, and throws if all are damaged or one cannot be read. With
  /// `local`, the snapshots that have survived count too.
  std::optional<int64_t> resume(const State& state);
  /// Where the last `resume` found its step: in that step's folder or in `local`. Empty if nowhere.
  [[nodiscard]] const std::string& resumed_from() const;

  /// Copies this rank's state into `local`, and in the background to another host. If there is no
  /// room or that host is slow, the step has no snapshot, and there is a warning.
  void snapshot(const State& state, int64_t step);
  /// Deletes the snapshots, for a run that has ended well.
  void clear_snapshots();

  /// Saves a step, and then deletes the earlier ones that are no longer kept. Later steps in the
  /// folder are abandoned: they stay there, but are no longer part of the run.
  void save(const State& state, int64_t step, const Metrics& metrics = {});

  /// Call it after every step. If SIGTERM has reached any rank, all save this step, wait until it
  /// is durable and return true; the caller should then exit.
  bool save_if_terminated(const State& state, int64_t step);

  /// Waits for a background save, and throws if it failed; and a bounded time for a snapshot.
  void wait();

  /// The run's steps, oldest first.
  [[nodiscard]] std::vector<int64_t> steps() const;
  [[nodiscard]] std::optional<int64_t> best_step() const;
  [[nodiscard]] std::string path(int64_t step) const;

 private:
  struct Run;
  std::shared_ptr<Run> run_;
};

/// For a process that serves a rank, such as a data loader's worker. Launchers send SIGTERM to it
/// as well, and the rank needs it to finish its step. From now on, only `owner`'s SIGTERM ends it.
void heed_sigterm_only_from(pid_t owner);

}  // namespace shardkit::checkpoint
