#include "shardkit/checkpoint/run.h"

#include <algorithm>
#include <filesystem>

#include "shardkit/checkpoint/sigterm.h"
#include "shardkit/comm/mesh_state.h"

namespace shardkit::checkpoint {
namespace {

store::Retention retention_of(const ManagerOptions& options) {
  return {options.keep_last, options.keep_best, options.metric, options.higher_is_better};
}

void check_manager_options(const std::string& root, const ManagerOptions& options) {
  if (root.empty()) fail("the path of the run's folder is empty");
  retention_of(options).check();
}

}  // namespace

Run::Run(const std::string& root, Mesh mesh, ManagerOptions options)
    : root_(root),
      mesh_(std::move(mesh)),
      options_(std::move(options)),
      folders_(std::make_shared<store::StepFolders>(
          std::filesystem::absolute(root.empty() ? "." : root).string())) {
  Saver::of(mesh_).settle("Manager");
  std::string trouble;
  mesh_.state()->channel->together("Manager", [&] {
    check_manager_options(root, options_);
    try {
      if (mesh_.rank() == 0) folders_->clear_interrupted();
    } catch (const Error& error) {
      trouble = error.what();  // A folder that is read-only can still be resumed from.
    }
  });
  if (!trouble.empty()) warn({.warn = options_.warn}, mesh_, "Manager: " + trouble);
  if (options_.catch_sigterm) sigterm_handler_ = catch_sigterm();
}

store::NewestStep Run::open_newest() {
  Saver::of(mesh_).settle("resume");
  Channel& channel = *mesh_.state()->channel;
  store::NewestStep newest = folders_->newest_intact(channel);
  std::string reasons;
  for (const auto& [step, reason] : newest.passed_over) {
    reasons += concat("\n  step ", step, ": ", reason);
    if (newest.step) {
      warn({.warn = options_.warn}, mesh_,
           concat("resume: passed over step ", step, " for step ", *newest.step, ": ", reason));
    }
  }
  if (!newest.step && !reasons.empty()) {
    fail("resume: no step in ", quote(root_), " is intact; to start afresh, move the folder away",
         reasons);
  }
  return newest;
}

void Run::save(SaveTask task, int64_t step, const Manager::Metrics& metrics) {
  // The channel compares the operations, and so the steps.
  mesh_.state()->channel->together(concat("the save of step ", step),
                                   [&] { task.path = folders_->path_to_save(step); });
  task.metrics = metrics;
  task.after_commit = [folders = folders_, step, retention = retention_of(options_)] {
    folders->prune(retention, step);
  };
  if (options_.keep_best > 0 && !metrics.empty() && !metrics.contains(options_.metric)) {
    warn({.warn = options_.warn}, mesh_,
         concat("save: step ", step, " has no metric ", quote(options_.metric),
                " and cannot be kept as the best"));
  }
  last_saved_.reset();
  if (options_.background) {
    last_job_ = Saver::of(mesh_).start(task);
  } else {
    for (const std::string& warning : Saver::of(mesh_).save(task)) {
      warn({.warn = options_.warn}, mesh_, "save: " + warning);
    }
  }
  last_saved_ = step;
}

bool Run::save_if_terminated(int64_t step, const std::function<void()>& save_step) {
  if (!sigterm_handler_) fail("save_if_terminated: the manager was made without catch_sigterm");
  Channel& channel = *mesh_.state()->channel;
  if (!channel.any(concat("save_if_terminated at step ", step), sigterm_has_arrived()))
    return false;
  // A second save of the step would lose its metrics.
  const bool saved =
      last_saved_ == step && !(last_job_ && last_job_->outcome(/*interruptible=*/true));
  try {
    wait();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& earlier) {
    // The last save must not be lost because an earlier one was.
    warn({.warn = options_.warn}, mesh_, earlier.what());
  }
  if (!saved) save_step();
  wait();
  return true;
}

void Run::wait() {
  Saver::of(mesh_).settle("wait");
}

std::vector<int64_t> Run::steps() const {
  std::vector<int64_t> steps = folders_->committed();
  std::ranges::reverse(steps);
  return steps;
}

std::string Run::path(int64_t step) const {
  return folders_->path(step);
}

std::optional<int64_t> Run::best_step() const {
  if (options_.metric.empty()) fail("best_step: the manager was made without a metric");
  return folders_->best(options_.metric, options_.higher_is_better);
}

}  // namespace shardkit::checkpoint
