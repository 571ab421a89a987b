#include "shardkit/checkpoint/saver.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <thread>

#include "shardkit/base/interrupt.h"
#include "shardkit/base/progress_bar.h"
#include "shardkit/checkpoint/staging.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/state/describe.h"
#include "shardkit/store/save.h"
#include "shardkit/store/watched_files.h"

namespace shardkit::checkpoint {
namespace {

/// The saves that are running or have failed, each with the process that started it: a forked
/// child has a copy of the list but none of the threads.
struct StartedJobs {
  std::mutex mutex;
  std::vector<std::pair<pid_t, std::shared_ptr<SaveJob>>> jobs;
};

StartedJobs& started_jobs() {
  static auto* const jobs = new StartedJobs;  // Never destroyed, since it is used at exit.
  return *jobs;
}

void finish_saves_at_exit() {
  if (finish_saves()) return;
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(1);
}

void watch_until_exit(const std::shared_ptr<SaveJob>& job) {
  [[maybe_unused]] static const int registered = std::atexit(finish_saves_at_exit);
  StartedJobs& started = started_jobs();
  const std::scoped_lock lock(started.mutex);
  std::erase_if(started.jobs, [](const auto& entry) {
    return entry.first != getpid() || (entry.second->done() && !entry.second->outcome(false));
  });
  started.jobs.emplace_back(getpid(), job);
}

std::vector<std::shared_ptr<SaveJob>> jobs_started_here() {
  StartedJobs& started = started_jobs();
  const std::scoped_lock lock(started.mutex);
  std::vector<std::shared_ptr<SaveJob>> jobs;
  for (const auto& [process, job] : started.jobs) {
    if (process == getpid()) jobs.push_back(job);
  }
  return jobs;
}

/// Programs that were written for DCP save what differs by rank without marking it.
bool keeps_each_ranks(const SaveTask& task) {
  return packing_for(task.format) == format::Packing::kDcp;
}

/// Plans, writes and commits.
std::vector<std::string> write_snapshot(const SaveTask& task, const store::Snapshot& snapshot,
                                        Channel& channel, std::chrono::milliseconds timeout,
                                        store::PlanCache& plans, bool in_background) {
  std::string base;
  if (task.before_writing) {
    store::WatchedFiles files(io::default_file_system(), channel, timeout);
    files.fail_together("save", [&] {
      if (channel.rank() == 0) base = task.before_writing(files);
    });
    base = channel.broadcast("save", base);
  }
  store::SaveOptions options{.plan_cache = &plans,
                             .metrics = task.metrics,
                             .timeout = timeout,
                             .packing = packing_for(task.format),
                             .base = base};
  if (!in_background) options.progress = show_progress("save", channel.rank());
  std::vector<std::string> warnings = store::save(task.path, snapshot, channel, options).warnings;
  options.progress = nullptr;
  if (task.after_commit)
    std::ranges::move(task.after_commit(channel), std::back_inserter(warnings));
  return warnings;
}

/// Runs `save` even if an earlier one has failed, and only then reports that.
template <typename Save>
auto save_despite(const std::string& earlier, std::string_view operation, std::string_view outcome,
                  const Save& save) {
  if (earlier.empty()) return save();
  try {
    save();
  } catch (const PeerError& error) {
    throw PeerError(concat(error.what(), "; before that, ", earlier));
  } catch (const Error& error) {
    fail(error.what(), "; before that, ", earlier);
  }
  fail(operation, ": ", earlier, "; the present save ", outcome);
}

}  // namespace

format::Packing packing_for(Format format) {
  if (format != Format::kShardkit && format != Format::kDcp)
    fail("a save's format is shardkit or dcp; for another, convert the checkpoint afterwards");
  return format == Format::kDcp ? format::Packing::kDcp : format::Packing::kSafetensors;
}

bool SaveJob::done() const {
  return failure_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

SaveJob::Failure SaveJob::outcome(bool interruptible) const {
  while (interruptible && failure_.wait_for(kPollInterval) != std::future_status::ready)
    check_interrupt();
  return failure_.get();
}

struct Saver::Reused {
  store::PlanCache plans;
  Staging staging;
  std::shared_ptr<Channel> channel;
};

Saver& Saver::of(const Mesh& mesh) {
  auto& slot = mesh.state()->saver;
  if (!slot) slot = std::make_shared<Saver>(*mesh.state());
  return *static_cast<Saver*>(slot.get());
}

Saver::Saver(comm::MeshState& mesh) : mesh_(mesh), reused_(std::make_shared<Reused>()) {}

Saver::~Saver() {
  if (job_ && std::ranges::count(jobs_started_here(), job_) > 0)
    job_->outcome(/*interruptible=*/false);
}

std::string Saver::untold_failure(std::string_view operation) {
  const std::optional<std::string> failure =
      job_ ? job_->outcome(/*interruptible=*/true) : std::nullopt;
  const std::shared_ptr<SaveJob> job = std::exchange(job_, nullptr);
  // All ranks had the same outcome, and one that was told is enough: often only rank 0 waits.
  const bool untold = failure && job->mark_told();
  return mesh_.channel->combine(operation, untold ? *failure : "",
                                [](std::string_view lower, std::string_view higher) {
                                  return std::string(higher.empty() ? higher : lower);
                                });
}

void Saver::wait() const {
  if (job_) job_->outcome(/*interruptible=*/true);
}

void Saver::settle(std::string_view operation) {
  const std::string reason = untold_failure(operation);
  if (!reason.empty()) fail(operation, ": ", reason);
}

std::vector<std::string> Saver::save(const State& state, const SaveTask& task) {
  return save_despite(untold_failure("save"), "save", "is complete", [&] {
    Staging staging;
    store::Snapshot snapshot;
    mesh_.channel->fail_together("save", [&] {
      snapshot = staging.take(describe_to_save(state, mesh_.channel->rank()),
                              {.may_differ = keeps_each_ranks(task)});
      staging.finish_copies();
    });
    return write_snapshot(task, snapshot, *mesh_.channel, mesh_.timeout, reused_->plans,
                          /*in_background=*/false);
  });
}

std::shared_ptr<SaveJob> Saver::start(const State& state, const SaveTask& task) {
  return save_despite(untold_failure("async_save"), "async_save", "has started all the same",
                      [&] { return start_thread(state, task); });
}

std::shared_ptr<SaveJob> Saver::start_thread(const State& state, SaveTask task) {
  if (mesh_.channel->any("async_save", !reused_->channel)) reused_->channel = mesh_.open_channel();
  store::Snapshot snapshot;
  const std::string subject = concat("the background save to ", quote(task.path), " failed: ");
  try {
    mesh_.channel->fail_together("async_save", [&] {
      task.path = io::absolute_path(task.path);  // The working directory may change meanwhile.
      snapshot = reused_->staging.take(
          describe_to_save(state, mesh_.channel->rank()),
          {.copy_all = true, .may_differ = keeps_each_ranks(task), .earlier = task.earlier});
    });
  } catch (...) {
    reused_->staging.return_earlier();
    throw;
  }
  task.earlier.reset();

  job_ = run_in_background([subject, reused = reused_, task = std::move(task),
                            timeout = mesh_.timeout,
                            snapshot = std::move(snapshot)]() -> SaveJob::Failure {
    try {
      reused->channel->fail_together("async_save", [&] { reused->staging.finish_copies(); });
      for (const std::string& warning : write_snapshot(task, snapshot, *reused->channel, timeout,
                                                       reused->plans, /*in_background=*/true)) {
        std::cerr << concat("shardkit: warning: async_save: ", warning, "\n");
      }
      return std::nullopt;
    } catch (const PeerError& error) {
      reused->channel.reset();  // The next save opens another.
      return subject + error.what();
    } catch (const std::exception& error) {
      return subject + error.what();
    }
  });
  return job_;
}

std::shared_ptr<SaveJob> run_in_background(std::function<SaveJob::Failure()> work) {
  std::promise<SaveJob::Failure> outcome;
  auto job = std::make_shared<SaveJob>(outcome.get_future());
  std::thread([outcome = std::move(outcome), work = std::move(work)]() mutable {
    SaveJob::Failure failure = work();
    work = nullptr;  // A channel must not be closed by a thread that nobody waits for.
    outcome.set_value(std::move(failure));
  }).detach();
  watch_until_exit(job);
  return job;
}

StateDict describe_to_save(const State& state, int rank) {
  state::Walk walk{.rank = rank};
  describe_root(state, walk);
  return std::move(walk.out);
}

bool finish_saves() {
  bool all_known = true;
  for (const auto& job : jobs_started_here()) {
    const std::optional<std::string> failure = job->outcome(/*interruptible=*/false);
    if (!failure || !job->mark_told()) continue;
    std::cerr << concat("shardkit: ", *failure, "\n");
    all_known = false;
  }
  return all_known;
}

void wait_for_saves() {
  for (const auto& job : jobs_started_here()) job->outcome(/*interruptible=*/true);
}

void save(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options.mesh);
  for (const std::string& warning : Saver::of(mesh).save(state, {path, options.format}))
    warn(options, mesh, "save: " + warning);
}

PendingSave async_save(const State& state, const std::string& path, const Options& options) {
  return PendingSave(
      Saver::of(choose_mesh(state, options.mesh)).start(state, {path, options.format}));
}

bool PendingSave::done() const {
  return job_->done();
}

void PendingSave::wait() const {
  if (const SaveJob::Failure failure = job_->outcome(/*interruptible=*/true)) {
    job_->mark_told();
    fail(*failure);
  }
}

store::Progress show_progress(std::string_view label, int rank) {
  if (rank != 0) return nullptr;
  const auto bar = std::make_shared<ProgressBar>(label, std::chrono::seconds(1));
  return [bar](int64_t done, int64_t total) { bar->update_bytes(done, total); };
}

void warn(const Options& options, const Mesh& mesh, const std::string& warning) {
  if (options.warn) {
    options.warn(warning);
  } else if (mesh.rank() == 0) {
    std::cerr << concat("shardkit: warning: ", warning, "\n");
  }
}

}  // namespace shardkit::checkpoint
