#include "shardkit/checkpoint/run.h"

#include <algorithm>

#include "shardkit/checkpoint/load.h"
#include "shardkit/checkpoint/sigterm.h"
#include "shardkit/comm/mesh_state.h"

namespace shardkit::checkpoint {
namespace {

store::Retention retention_of(const ManagerOptions& options) {
  return {options.keep_last, options.keep_best, options.metric, options.higher_is_better};
}

/// The save stands whatever happens here, so it returns warnings.
std::vector<std::string> prune_steps(store::StepKeeper& keeper, int64_t step, Channel& channel) {
  std::vector<std::string> warnings;
  try {
    for (const auto& [damaged, reason] : keeper.prune(step, channel).damaged) {
      warnings.push_back(concat("step ", damaged, " no longer counts among those kept: ", reason));
    }
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    warnings.emplace_back(error.what());
  }
  return channel.rank() == 0 ? warnings : std::vector<std::string>();
}

}  // namespace

Run::Run(const std::string& root, Mesh mesh, ManagerOptions options)
    : root_(root), mesh_(std::move(mesh)), options_(std::move(options)) {
  Saver::of(mesh_).settle("Manager");
  std::string trouble;
  mesh_.state()->channel->together("Manager", [&] {
    if (root.empty()) fail("the path of the run's folder is empty");
    keeper_ = std::make_shared<store::StepKeeper>(io::absolute_path(root), retention_of(options_),
                                                  mesh_.state()->timeout);
    if (mesh_.rank() != 0) return;
    try {
      keeper_->folders().clear_interrupted();
      keeper_->read_ahead();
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
  store::NewestStep newest = keeper_->resume(channel);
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
  if (newest.source) newest.source->show_buffers_of(channel.rank(), channel.size());
  return newest;
}

void Run::save(SaveTask task, int64_t step, const Manager::Metrics& metrics) {
  // The channel compares the operations, and so the steps.
  Channel& channel = *mesh_.state()->channel;
  channel.together(concat("the save of step ", step), [&] { task.path = path(step); });
  task.metrics = metrics;
  const std::string root = io::parent_path(task.path);
  task.before_writing = [root, step](io::FileSystem& files) {
    static_cast<void>(store::StepFolders(root, files).path_to_save(step));
  };
  task.after_commit = [keeper = keeper_, step, metrics,
                       loaded = has_loaded_from(root)](Channel& its_channel) {
    keeper->adopt(step, metrics, its_channel, loaded);
    return prune_steps(*keeper, step, its_channel);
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
  std::vector<int64_t> steps = keeper_->steps();
  std::ranges::reverse(steps);
  return steps;
}

std::string Run::path(int64_t step) const {
  return keeper_->folders().path(step);
}

std::optional<int64_t> Run::best_step() const {
  if (options_.metric.empty()) fail("best_step: the manager was made without a metric");
  return keeper_->best();
}

}  // namespace shardkit::checkpoint
