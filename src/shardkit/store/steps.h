#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/io/file_system.h"
#include "shardkit/store/source.h"
#include "shardkit/store/watched_files.h"

namespace shardkit::store {

struct PassedOver {
  int64_t step = 0;
  std::string reason;
};

struct NewestStep {
  std::optional<int64_t> step;     ///< Nothing if no step is intact.
  std::unique_ptr<Source> source;  ///< That step, opened.
  /// Newer steps that are damaged or unfinished, newest first. The caller should warn of them.
  /// If no step is intact, the abandoned ones follow.
  std::vector<PassedOver> passed_over;
};

/// The steps in a run's folder, newest first, as their names show them.
struct StepNames {
  std::vector<int64_t> live;  ///< Committed or not.
  std::set<int64_t> abandoned;
};

struct StepVerdict {
  std::unique_ptr<Source> source;  ///< Null if it could not be opened.
  std::string damage;              ///< Empty if the step is intact.
};

/// A run's checkpoints: the folders step-0, step-100... in one root folder. An empty file
/// step-N.abandoned beside one takes it out of the run, and keeps it from being deleted.
///
/// It holds no state, and each call is safe beside another job's calls and if the process dies
/// half-way. Files and folders that shardkit did not write are left alone. One rank makes the
/// calls, unless they say otherwise.
class StepFolders {
 public:
  explicit StepFolders(std::string root, io::FileSystem& files = io::default_file_system());

  /// A step's folder. The step must not be negative.
  [[nodiscard]] std::string path(int64_t step) const;

  /// `path`, but it throws for a symbolic link. Such a step belongs to another run, from which this
  /// one was started, and nothing here changes it.
  [[nodiscard]] std::string path_to_save(int64_t step) const;

  [[nodiscard]] StepNames names() const;

  /// The live steps that shardkit committed, newest first. Their data is not verified.
  [[nodiscard]] std::vector<int64_t> committed() const;
  [[nodiscard]] bool is_committed(int64_t step) const;

  /// The newest up to `step`, or else the newest.
  [[nodiscard]] std::optional<int64_t> nearest_committed(int64_t step) const;

  /// Both are durable once they return.
  void abandon(int64_t step) const;
  void take_back(int64_t step) const;

  /// Deletes what interrupted saves and deletions left. Saves that are still running are spared.
  void clear_interrupted() const;

  /// Reads every byte of a step. Every rank must call it; they share the reading and get the same
  /// answer. If the step cannot be read for another reason than damage, all throw.
  StepVerdict verify(int64_t step, WatchedFiles& files, std::string_view operation,
                     const Progress& progress = {}) const;

  /// The newest live step that verifies; here a step that DCP wrote counts too. Every rank must
  /// call it. Only damage passes over a step, since training would overwrite it.
  /// Steps before `first` are not looked at.
  NewestStep newest_intact(Channel& channel, const Progress& progress = {},
                           std::optional<int64_t> first = {}) const;

 private:
  [[nodiscard]] std::string marker_path(int64_t step) const;

  std::string root_;
  io::FileSystem* files_;
};

}  // namespace shardkit::store
