#include "shardkit/checkpoint/manager.h"

#include "shardkit/checkpoint/load.h"
#include "shardkit/checkpoint/run.h"

namespace shardkit::checkpoint {

Manager::Manager(const std::string& root, Mesh mesh, ManagerOptions options)
    : run_(std::make_shared<Run>(root, std::move(mesh), std::move(options))) {}

std::optional<int64_t> Manager::resume(const State& state) {
  const store::NewestStep newest = run_->open_newest();
  if (newest.step) load_from(state, *newest.source, run_->mesh(), {.warn = run_->options().warn});
  return newest.step;
}

void Manager::save(const State& state, int64_t step, const Metrics& metrics) {
  run_->save(task_for(state, run_->mesh(), ""), step, metrics);
}

bool Manager::save_if_terminated(const State& state, int64_t step) {
  return run_->save_if_terminated(step, [&] { save(state, step); });
}

void Manager::wait() {
  run_->wait();
}

std::vector<int64_t> Manager::steps() const {
  return run_->steps();
}

std::optional<int64_t> Manager::best_step() const {
  return run_->best_step();
}

std::string Manager::path(int64_t step) const {
  return run_->path(step);
}

}  // namespace shardkit::checkpoint
