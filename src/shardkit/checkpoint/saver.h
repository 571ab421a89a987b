#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/io/file_system.h"

namespace shardkit::checkpoint {

/// The outcome of one background save. Thread-safe.
class SaveJob {
 public:
  explicit SaveJob(std::string path) : path_(std::move(path)) {}

  void finish(std::optional<std::string> failure);
  [[nodiscard]] bool done() const;
  /// Waits, and gives the reason if the save failed. Ctrl-C ends the wait if `interruptible`.
  std::optional<std::string> outcome(bool interruptible) const;
  /// Records that the caller knows of a failure. False if that was so already.
  bool mark_told();

 private:
  std::string path_;
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  bool done_ = false;
  bool told_ = false;
  std::optional<std::string> failure_;
};

struct SaveTask {
  /// Gives this rank's state. It runs on the calling thread, and what it throws reaches all ranks.
  std::function<StateDict()> collect;
  std::string path;
  std::map<std::string, double> metrics;
  /// Runs on rank 0, and may refuse the folder.
  std::function<void(io::FileSystem&)> before_writing;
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
  std::vector<std::string> save(const SaveTask& task);
  std::shared_ptr<SaveJob> start(const SaveTask& task);
  /// Waits for the background save, and throws on all ranks if it failed and one was not told.
  void settle(std::string_view operation);

 private:
  struct Reused;

  /// `settle`, but it returns the reason.
  std::string untold_failure(std::string_view operation);
  std::shared_ptr<SaveJob> start_thread(const SaveTask& task);

  comm::MeshState& mesh_;
  std::shared_ptr<Reused> reused_;  ///< Shared with the thread of a running save.
  std::shared_ptr<SaveJob> job_;
};

/// Waits for every background save of this process. If one failed and nobody was told, it prints
/// why and returns false. It runs by itself at exit.
bool finish_saves();

/// Waits for them too, so that a reader on another mesh finds what they write. It reports nothing.
void wait_for_saves();

/// The task that saves `state` on the mesh.
SaveTask task_for(const State& state, const Mesh& mesh, std::string path);
/// Tells the user, as `options` say.
void warn(const Options& options, const Mesh& mesh, const std::string& warning);

}  // namespace shardkit::checkpoint
