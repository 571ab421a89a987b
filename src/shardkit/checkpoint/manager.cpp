#include "shardkit/checkpoint/manager.h"

#include <algorithm>
#include <iostream>

#include "shardkit/checkpoint/load.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/checkpoint/sigterm.h"
#include "shardkit/checkpoint/snapshotter.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/store/local/lineage.h"
#include "shardkit/store/step_keeper.h"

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

struct Manager::Run {
  std::string root;
  Mesh mesh;
  ManagerOptions options;
  std::shared_ptr<store::StepKeeper> keeper;  ///< Shared with the thread of a running save.
  std::optional<int64_t> last_saved;
  std::shared_ptr<SaveJob> last_job;
  std::shared_ptr<void> sigterm_handler;
  std::unique_ptr<Snapshotter> snapshots;  ///< Null without `local`.
  std::string resumed_from;

  [[nodiscard]] Channel& channel() const { return *mesh.state()->channel; }
  void tell(const std::string& warning) const { warn({.warn = options.warn}, mesh, warning); }

  [[nodiscard]] Snapshotter& snapshotter(std::string_view operation) const {
    if (!snapshots) fail(operation, ": the manager was made without local");
    return *snapshots;
  }
};

Manager::Manager(const std::string& root, Mesh mesh, ManagerOptions options)
    : run_(std::make_shared<Run>(Run{root, std::move(mesh), std::move(options)})) {
  Run& run = *run_;
  Saver::of(run.mesh).settle("Manager");
  std::string trouble;
  std::string local;
  run.channel().fail_together("Manager", [&] {
    if (root.empty()) fail("the path of the run's folder is empty");
    if (packing_for(run.options.format) == format::Packing::kDcp && run.options.incremental)
      fail("incremental steps cannot have the format dcp; choose one of the two");
    io::refuse_url(run.options.local);
    if (!run.options.local.empty()) local = io::absolute_path(run.options.local);
    run.keeper = std::make_shared<store::StepKeeper>(
        io::absolute_path(root), retention_of(run.options), run.mesh.state()->timeout);
    if (run.mesh.rank() != 0) return;
    try {
      run.keeper->folders().clear_interrupted();
      run.keeper->read_ahead();
    } catch (const Error& error) {
      trouble = error.what();  // A folder that is read-only can still be resumed from.
    }
  });
  if (!trouble.empty()) run.tell("Manager: " + trouble);
  if (!run.channel().all_equal("Manager", local.empty() ? "without" : "with"))
    fail("Manager: only some ranks were given local");
  if (!local.empty()) {
    run.snapshots =
        std::make_unique<Snapshotter>(local, io::absolute_path(root), run.keeper, run.mesh,
                                      [&run](const std::string& warning) { run.tell(warning); });
  }
  if (run.options.catch_sigterm) run.sigterm_handler = catch_sigterm();
}

std::optional<int64_t> Manager::resume(const State& state) {
  Run& run = *run_;
  Saver::of(run.mesh).settle("resume");
  store::local::Recovered snapshot;
  if (run.snapshots) snapshot = run.snapshots->recover();
  store::NewestStep newest =
      run.keeper->resume(run.channel(), show_progress("verify", run.mesh.rank()),
                         snapshot.label ? std::optional(snapshot.label->step) : std::nullopt);
  // A save stands before a snapshot of its step, since it may have been made later.
  if (newest.step) {
    snapshot.label.reset();
  } else if (snapshot.label) {
    newest.step = snapshot.label->step;
    newest.source = std::move(snapshot.source);
  }

  if (!snapshot.trouble.empty()) run.tell("resume: " + snapshot.trouble);
  for (const auto& [step, reason] : snapshot.passed_over) {
    if (step > newest.step)
      run.tell(concat("resume: passed over the snapshot of step ", step, ": ", reason));
  }
  std::string reasons;
  for (const auto& [step, reason] : newest.passed_over) {
    reasons += concat("\n  step ", step, ": ", reason);
    if (newest.step)
      run.tell(concat("resume: passed over step ", step, " for step ", *newest.step, ": ", reason));
  }
  if (newest.step) {
    newest.source->show_buffers_of(run.mesh.rank(), run.mesh.size());
    load_from(state, *newest.source, run.mesh, {.warn = run.options.warn});
    newest.source.reset();
    run.resumed_from = snapshot.label ? run.options.local : path(*newest.step);
  } else if (!reasons.empty()) {
    fail("resume: no step in ", quote(run.root),
         " is intact; to start afresh, move the folder away", reasons);
  } else {
    run.resumed_from.clear();
  }
  if (!run.snapshots) return newest.step;

  run.snapshots->resumed(newest.step, snapshot);
  if (newest.step && run.mesh.rank() == 0) {
    std::cerr << concat("shardkit: resume: took step ", *newest.step, " from ",
                        snapshot.label ? "the snapshots in " : "", quote(run.resumed_from), "\n");
  }
  return newest.step;
}

const std::string& Manager::resumed_from() const {
  return run_->resumed_from;
}

void Manager::snapshot(const State& state, int64_t step) {
  run_->snapshotter("snapshot").take(state, step, run_->options.format == Format::kDcp);
}

void Manager::clear_snapshots() {
  run_->snapshotter("clear_snapshots").clear();
}

void Manager::save(const State& state, int64_t step, const Metrics& metrics) {
  Run& run = *run_;
  SaveTask task{.format = run.options.format, .metrics = metrics};
  // The channel compares the operations, and so the steps.
  run.channel().fail_together(concat("the save of step ", step), [&] { task.path = path(step); });
  const std::string root = io::parent_path(task.path);
  std::optional<store::local::Lineage> lineage;
  if (run.snapshots) {
    Snapshotter::ForSave snapshot = run.snapshots->begin_save(step);
    lineage = snapshot.lineage;
    if (run.options.background) task.earlier = std::move(snapshot.copies);
  }
  task.before_writing = [root, step, incremental = run.options.incremental,
                         has_snapshots = run.snapshots != nullptr](io::FileSystem& files) {
    // Those that an earlier job took are now of another history.
    if (!has_snapshots) store::local::remove_lineage(files, root);
    const store::StepFolders folders(root, files);
    static_cast<void>(folders.path_to_save(step));
    const std::optional<int64_t> base =
        incremental ? folders.nearest_committed(step) : std::nullopt;
    return base ? folders.path(*base) : "";
  };
  task.after_commit = [keeper = run.keeper, step, metrics, lineage, root,
                       timeout = run.mesh.state()->timeout,
                       loaded = has_loaded_from(root)](Channel& channel) {
    keeper->adopt(step, metrics, channel, loaded);
    if (lineage) {
      store::WatchedFiles files(io::default_file_system(), channel, timeout);
      files.fail_together("save", [&] {
        if (channel.rank() == 0) store::local::write_lineage(files, root, *lineage);
      });
    }
    return prune_steps(*keeper, step, channel);
  };
  if (run.options.keep_best > 0 && !metrics.empty() && !metrics.contains(run.options.metric)) {
    run.tell(concat("save: step ", step, " has no metric ", quote(run.options.metric),
                    " and cannot be kept as the best"));
  }
  run.last_saved.reset();
  Saver& saver = Saver::of(run.mesh);
  if (run.options.background) {
    run.last_job = saver.start(state, task);
  } else {
    for (const std::string& warning : saver.save(state, task)) run.tell("save: " + warning);
  }
  run.last_saved = step;
}

bool Manager::save_if_terminated(const State& state, int64_t step) {
  const Run& run = *run_;
  if (!run.sigterm_handler) fail("save_if_terminated: the manager was made without catch_sigterm");
  if (!run.channel().any(concat("save_if_terminated at step ", step), sigterm_has_arrived()))
    return false;
  // A second save of the step would lose its metrics.
  const bool saved =
      run.last_saved == step && !(run.last_job && run.last_job->outcome(/*interruptible=*/true));
  std::string earlier_failure;  // The last save must not be lost because an earlier one was.
  try {
    wait();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    earlier_failure = error.what();
  }
  if (!saved) save(state, step);
  wait();
  if (!earlier_failure.empty()) run.tell(earlier_failure);
  return true;
}

void Manager::wait() {
  if (run_->snapshots) run_->snapshots->settle();
  Saver::of(run_->mesh).settle("wait");
}

std::vector<int64_t> Manager::steps() const {
  std::vector<int64_t> steps = run_->keeper->steps();
  std::ranges::reverse(steps);
  return steps;
}

std::string Manager::path(int64_t step) const {
  return run_->keeper->folders().path(step);
}

std::optional<int64_t> Manager::best_step() const {
  if (run_->options.metric.empty()) fail("best_step: the manager was made without a metric");
  return run_->keeper->best();
}

}  // namespace shardkit::checkpoint
