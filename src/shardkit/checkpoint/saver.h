#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/format/manifest.h"
#include "shardkit/store/source.h"

namespace shardkit::checkpoint {

/// The outcome of one background save. Thread-safe.
class SaveJob {
 public:
  using Failure = std::optional<std::string>;

  explicit SaveJob(std::shared_future<Failure> failure) : failure_(std::move(failure)) {}

  [[nodiscard]] bool done() const;
  /// Waits, and gives the reason if the save failed. Ctrl-C ends the wait if `interruptible`.
  Failure outcome(bool interruptible) const;
  /// Records that the caller knows of a failure. False if that was so already.
  bool mark_told() { return !told_.exchange(true); }

 private:
  std::shared_future<Failure> failure_;
  std::atomic<bool> told_ = false;
};

struct StagedCopies;

/// Runs `work` on a thread that the process waits for at exit, and destroys it before the job is
/// done.
std::shared_ptr<SaveJob> run_in_background(std::function<SaveJob::Failure()> work);

StateDict describe_to_save(const State& state, int rank);

/// Throws for a format that only `convert` writes.
format::Packing packing_for(Format format);

/// Where a save goes, and what is done around it.
struct SaveTask {
  std::string path;
  Format format = Format::kShardkit;
  std::map<std::string, double> metrics;
  /// For a background save: a snapshot from which it copies, in the background, what that has.
  std::shared_ptr<const StagedCopies> earlier;
  /// Runs on rank 0, and may refuse the folder. It returns `store::SaveOptions::base`.
  std::function<std::string(io::FileSystem&)> before_writing;
  /// Runs on every rank once the checkpoint is durable, and returns warnings.
  std::function<std::vector<std::string>(Channel&)> after_commit;
};

/// A mesh's saves, one at a time, and what they reuse: plans, staging memory and a channel.
/// Every rank must make the calls.
class Saver {
 public:
  static Saver& of(const Mesh& mesh);

  explicit Saver(comm::MeshState& mesh);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();

  // If the last background save failed and nobody was told, these two throw that, but only once
  // their own save is durable or has started.

  /// Returns the warnings, which only rank 0 has.
  std::vector<std::string> save(const State& state, const SaveTask& task);
  std::shared_ptr<SaveJob> start(const State& state, const SaveTask& task);
  /// Waits for the background save, and throws on all ranks if it failed and one was not told.
  void settle(std::string_view operation);
  /// Only waits. One rank may call it alone.
  void wait() const;

 private:
  struct Reused;

  /// `settle`, but it returns the reason.
  std::string untold_failure(std::string_view operation);
  std::shared_ptr<SaveJob> start_thread(const State& state, SaveTask task);

  comm::MeshState& mesh_;
  std::shared_ptr<Reused> reused_;  ///< Shared with the thread of a running save.
  std::shared_ptr<SaveJob> job_;
};

/// Waits for every background save of this process. If one failed and nobody was told, it prints
/// why and returns false. It runs by itself at exit.
bool finish_saves();

/// Waits for them too, so that a reader on another mesh finds what they write. It reports nothing.
void wait_for_saves();

/// A bar on rank 0's terminal, for work that takes a while. It goes with the last copy.
store::Progress show_progress(std::string_view label, int rank);

/// Tells the user, as `options` say.
void warn(const Options& options, const Mesh& mesh, const std::string& warning);

}  // namespace shardkit::checkpoint
