#include "shardkit/checkpoint/saver.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "shardkit/base/interrupt.h"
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

std::vector<std::string> write_snapshot(const SaveTask& task, const store::Snapshot& snapshot,
                                        Channel& channel, std::chrono::milliseconds timeout,
                                        store::PlanCache& plans) {
  if (task.before_writing) {
    store::WatchedFiles files(io::posix_file_system(), channel, timeout);
    files.together("save", [&] {
      if (channel.rank() == 0) task.before_writing(files);
    });
  }
  const store::SaveOptions options{
      .plan_cache = &plans, .metrics = task.metrics, .timeout = timeout};
  std::vector<std::string> warnings = store::save(task.path, snapshot, channel, options).warnings;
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

void SaveJob::finish(std::optional<std::string> failure) {
  const std::scoped_lock lock(mutex_);
  if (failure) failure_ = concat("the background save to ", quote(path_), " failed: ", *failure);
  done_ = true;
  finished_.notify_all();
}

bool SaveJob::done() const {
  const std::scoped_lock lock(mutex_);
  return done_;
}

std::optional<std::string> SaveJob::outcome(bool interruptible) const {
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, kPollInterval, [&] { return done_; })) {
    lock.unlock();
    if (interruptible) check_interrupt();
    lock.lock();
  }
  return failure_;
}

bool SaveJob::mark_told() {
  const std::scoped_lock lock(mutex_);
  return !std::exchange(told_, true);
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

void Saver::settle(std::string_view operation) {
  const std::string reason = untold_failure(operation);
  if (!reason.empty()) fail(operation, ": ", reason);
}

std::vector<std::string> Saver::save(const SaveTask& task) {
  return save_despite(untold_failure("save"), "save", "is complete", [&] {
    Staging staging;
    store::Snapshot snapshot;
    mesh_.channel->together("save", [&] {
      snapshot = staging.take(task.collect(), /*copy_all=*/false);
      staging.wait_for_devices();
    });
    return write_snapshot(task, snapshot, *mesh_.channel, mesh_.timeout, reused_->plans);
  });
}

std::shared_ptr<SaveJob> Saver::start(const SaveTask& task) {
  return save_despite(untold_failure("async_save"), "async_save", "has started all the same",
                      [&] { return start_thread(task); });
}

std::shared_ptr<SaveJob> Saver::start_thread(const SaveTask& task) {
  if (mesh_.channel->any("async_save", !reused_->channel)) reused_->channel = mesh_.open_channel();
  store::Snapshot snapshot;
  // The thread holds nothing of the caller's, and is not misled by a later change of directory.
  SaveTask rest = task;
  rest.collect = nullptr;
  mesh_.channel->together("async_save", [&] {
    rest.path = io::absolute_path(task.path);
    snapshot = reused_->staging.take(task.collect(), /*copy_all=*/true);
  });

  auto job = std::make_shared<SaveJob>(task.path);
  std::thread([job, reused = reused_, rest = std::move(rest), timeout = mesh_.timeout,
               snapshot = std::move(snapshot)]() mutable {
    std::optional<std::string> failure;
    try {
      reused->channel->together("async_save", [&] { reused->staging.wait_for_devices(); });
      for (const std::string& warning :
           write_snapshot(rest, snapshot, *reused->channel, timeout, reused->plans)) {
        std::cerr << concat("shardkit: warning: async_save: ", warning, "\n");
      }
    } catch (const PeerError& error) {
      failure = error.what();
      reused->channel.reset();  // The next save opens another.
    } catch (const std::exception& error) {
      failure = error.what();
    }
    reused.reset();  // The channel must not be closed by a thread that nobody waits for.
    job->finish(std::move(failure));
  }).detach();
  watch_until_exit(job);
  return job_ = job;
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

SaveTask task_for(const State& state, const Mesh& mesh, std::string path) {
  const auto collect = [&state, rank = mesh.rank()] {
    state::Walk walk{.modules = state::Describer::of(state).modules, .rank = rank};
    format::Value tree = describe(state, walk, "").node;
    walk.out.tree = std::move(tree);
    return std::move(walk.out);
  };
  return {.collect = collect, .path = std::move(path)};
}

void warn(const Options& options, const Mesh& mesh, const std::string& warning) {
  if (options.warn) {
    options.warn(warning);
  } else if (mesh.rank() == 0) {
    std::cerr << concat("shardkit: warning: ", warning, "\n");
  }
}

}  // namespace shardkit::checkpoint
