#include "shardkit/checkpoint/manager.h"

#include <algorithm>
#include <filesystem>

#include "shardkit/checkpoint/read.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/checkpoint/sigterm.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/store/steps.h"

namespace shardkit::checkpoint {
namespace {

void check_manager_options(const std::string& root, const ManagerOptions& options) {
  if (root.empty()) fail("the path of the run's folder is empty");
  if (options.keep_last < 1) fail("keep_last is ", options.keep_last, "; expected 1 or more");
  if (options.keep_best < 0) fail("keep_best is ", options.keep_best, "; expected 0 or more");
  if (options.keep_best > 0 && options.metric.empty()) fail("keep_best needs the name of a metric");
}

}  // namespace

Manager::Manager(const std::string& root, Mesh mesh, ManagerOptions options)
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

store::NewestStep Manager::open_newest() {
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

std::optional<int64_t> Manager::resume(const State& state) {
  const store::NewestStep newest = open_newest();
  if (newest.step) load_from(state, *newest.source, mesh_, {.warn = options_.warn});
  return newest.step;
}

void Manager::save_task(SaveTask task, int64_t step, const Metrics& metrics) {
  // The channel compares the operations, and so the steps.
  mesh_.state()->channel->together(concat("the save of step ", step),
                                   [&] { task.path = path(step); });
  task.metrics = metrics;
  task.after_commit = [folders = folders_, step,
                       retention = store::Retention{options_.keep_last, options_.keep_best,
                                                    options_.metric, options_.higher_is_better}] {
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

void Manager::save(const State& state, int64_t step, const Metrics& metrics) {
  save_task(task_for(state, mesh_, ""), step, metrics);
}

bool Manager::terminated(int64_t step) {
  if (!sigterm_handler_) fail("save_if_terminated: the manager was made without catch_sigterm");
  return mesh_.state()->channel->any(concat("save_if_terminated at step ", step),
                                     sigterm_has_arrived());
}

bool Manager::has_saved(int64_t step) const {
  return last_saved_ == step && !(last_job_ && last_job_->outcome(/*interruptible=*/true));
}

bool Manager::save_if_terminated(const State& state, int64_t step) {
  if (!terminated(step)) return false;
  if (!has_saved(step)) save(state, step);
  wait();
  return true;
}

void Manager::wait() {
  Saver::of(mesh_).settle("wait");
}

std::vector<int64_t> Manager::steps() const {
  std::vector<int64_t> steps = folders_->committed();
  std::ranges::reverse(steps);
  return steps;
}

std::string Manager::path(int64_t step) const {
  return folders_->path(step);
}

std::optional<int64_t> Manager::best_step() const {
  if (options_.metric.empty()) fail("best_step: the manager was made without a metric");
  return folders_->best(options_.metric, options_.higher_is_better);
}

}  // namespace shardkit::checkpoint
