#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/io/file_system.h"
#include "shardkit/store/source.h"

namespace shardkit::store {

/// Which steps `StepFolders::prune` keeps.
struct Retention {
  int keep_last = 3;  ///< At least 1.
  /// Kept as well, by `metric`. A step that lacks it, or has NaN, is not ranked.
  int keep_best = 0;
  std::string metric;  ///< A name in `SaveOptions::metrics`.
  bool higher_is_better = false;

  /// Throws if it makes no sense.
  void check() const;
};

struct PassedOver {
  int64_t step = 0;
  std::string reason;
};

struct NewestStep {
  std::optional<int64_t> step;     ///< Nothing if no step is intact.
  std::unique_ptr<Source> source;  ///< That step, opened.
  /// Newer steps that are damaged or unfinished, newest first. The caller should warn of them.
  std::vector<PassedOver> passed_over;
};

/// A run's checkpoints: the folders step-0, step-100... in one root folder. It holds no state, and
/// each call is safe beside another job's calls and if the process dies half-way. Files and folders
/// that shardkit did not write are left alone. Except for `newest_intact`, one rank makes the
/// calls.
class StepFolders {
 public:
  explicit StepFolders(std::string root, io::FileSystem& files = io::posix_file_system());

  /// A step's folder. The step must not be negative.
  [[nodiscard]] std::string path(int64_t step) const;

  /// `path`, but it throws for a symbolic link. Such a step belongs to another run, from which this
  /// one was started, and nothing here changes it.
  [[nodiscard]] std::string path_to_save(int64_t step) const;

  /// The steps that have been committed, newest first. Their data is not verified.
  [[nodiscard]] std::vector<int64_t> committed() const;

  /// The step with the best recorded metric; the newer wins a tie. Damaged manifests are passed
  /// over, and one that cannot be read for another reason throws.
  [[nodiscard]] std::optional<int64_t> best(const std::string& metric, bool higher_is_better) const;

  /// Deletes the steps that `retention` does not keep, and returns them. Pass the step that was
  /// just saved as `latest`. Later steps, left by a run that went further, are neither counted nor
  /// deleted, since they may be the damaged ones that a resume passed over. Nor is a step whose
  /// manifest cannot be read, and one that is a symbolic link is never deleted.
  std::vector<int64_t> prune(const Retention& retention, int64_t latest) const;

  /// Deletes what interrupted saves and deletions left. Saves that are still running are spared.
  void clear_interrupted() const;

  /// The newest step whose every byte verifies; here a step that DCP wrote counts too. Every rank
  /// must call it; they share the reading and get the same answer. Only damage passes over a step.
  /// If one cannot be read for any other reason, all throw, since training would overwrite it.
  NewestStep newest_intact(Channel& channel) const;

 private:
  /// Every step folder, committed or not, newest first.
  [[nodiscard]] std::vector<int64_t> numbered() const;

  std::string root_;
  io::FileSystem* files_;
};

}  // namespace shardkit::store
