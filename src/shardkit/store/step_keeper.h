#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkit/store/steps.h"

namespace shardkit::store {

/// Which steps a run keeps.
struct Retention {
  int keep_last = 3;  ///< At least 1.
  /// Kept as well, by `metric`. A step that lacks it, or has NaN, is not ranked.
  int keep_best = 0;
  std::string metric;  ///< A name in `SaveOptions::metrics`.
  bool higher_is_better = false;

  /// Throws if it makes no sense.
  void check() const;
};

struct Pruned {
  std::vector<int64_t> deleted;     ///< On rank 0.
  std::vector<PassedOver> damaged;  ///< Found in passing, and abandoned.
};

/// Decides which of a run's steps count and which go. It remembers what it has read, so that a save
/// costs the same however many steps are kept.
///
/// Every rank has one and makes the calls that take a channel, from one thread at a time. The const
/// ones may be made meanwhile, by any rank alone.
class StepKeeper {
 public:
  /// `timeout` is that of the channels: see WatchedFiles.
  StepKeeper(std::string root, Retention retention, std::chrono::milliseconds timeout = {},
             io::FileSystem& files = io::default_file_system());

  [[nodiscard]] const StepFolders& folders() const { return folders_; }

  /// The committed steps that count, newest first.
  [[nodiscard]] std::vector<int64_t> steps() const;
  /// The one of them with the best metric; the newer wins a tie. Damaged manifests are passed over,
  /// and one that cannot be read for another reason throws.
  [[nodiscard]] std::optional<int64_t> best() const;

  /// For rank 0. Reads the steps' manifests now, so that no save has to.
  void read_ahead();

  /// `StepFolders::newest_intact`. The steps that it passes over no longer count. `first` is a step
  /// that the run has from elsewhere.
  NewestStep resume(Channel& channel, const Progress& progress = {},
                    std::optional<int64_t> first = {});

  /// Makes a step that was just committed the run's newest. Later steps are left from a run that
  /// went further; they are abandoned, and so are those that `resume` found damaged. The
  /// earlier steps go with the later ones if this run started from nothing: it has not resumed,
  /// saved or, as rank 0's `loaded_a_step` says, loaded one in another way.
  void adopt(int64_t step, const std::map<std::string, double>& metrics, Channel& channel,
             bool loaded_a_step = false);

  /// Abandons what `adopt` would, for a run that is at a step which it has not saved.
  void leave_behind(int64_t step, Channel& channel, bool loaded_a_step);

  /// Deletes the steps before `latest` that are not kept, but first reads back the newest and the
  /// best of those that stay, unless it has done so and their files are untouched. A step whose
  /// manifest cannot be read is neither counted nor deleted, and one that is a symbolic link is
  /// never deleted.
  Pruned prune(int64_t latest, Channel& channel);

 private:
  struct Step {
    bool counts = false;
    bool is_link = false;
    std::optional<uint64_t> verified;  ///< What `stamp_of` gave just before it verified.
    std::optional<double> score;       ///< Lower is better.
  };

  struct Choice {
    std::vector<int64_t> doomed;
    std::vector<int64_t> relied_on;
  };

  [[nodiscard]] std::optional<double> score_of(const std::map<std::string, double>& metrics) const;
  /// Changes when one of a step's files is written to or taken away.
  [[nodiscard]] uint64_t stamp_of(int64_t step, io::FileSystem& files) const;
  [[nodiscard]] Step read_step(int64_t step, io::FileSystem& files) const;
  void abandon_others(int64_t step, bool loaded_a_step, const StepNames& names,
                      io::FileSystem& files);
  void refresh(int64_t latest, io::FileSystem& files);
  [[nodiscard]] Choice choose(int64_t latest) const;
  /// False if another job changed the step meanwhile, so that nothing is known of it.
  bool check_step(int64_t step, uint64_t stamp, WatchedFiles& files, Pruned& pruned);
  [[nodiscard]] std::set<int64_t> passed_over() const;

  std::string root_;
  Retention retention_;
  std::chrono::milliseconds timeout_;
  io::FileSystem* files_;
  StepFolders folders_;
  bool has_past_ = false;                          ///< Whether it has resumed or saved.
  std::map<int64_t, Step, std::greater<>> known_;  ///< On rank 0.

  mutable std::mutex mutex_;
  /// Guarded by `mutex_`. They are marked only by a save: a job that just reads must change
  /// nothing.
  std::set<int64_t> passed_over_;
};

}  // namespace shardkit::store
