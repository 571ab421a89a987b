#include "shardkit/checkpoint/checkpoint.h"

#include "shardkit/checkpoint/load.h"
#include "shardkit/checkpoint/saver.h"

namespace shardkit::checkpoint {

void save(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options.mesh);
  for (const std::string& warning : Saver::of(mesh).save(task_for(state, mesh, path))) {
    warn(options, mesh, "save: " + warning);
  }
}

PendingSave async_save(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options.mesh);
  return PendingSave(Saver::of(mesh).start(task_for(state, mesh, path)));
}

void load(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options.mesh);
  load_from(state, *open_source(path, mesh), mesh, options);
}

StateDict read(const std::string& path, const std::vector<std::string>& keys,
               const Options& options) {
  StateDict dict;
  for (const std::string& key : keys) dict.tree.as_dict().set(key, {});
  const Mesh mesh = choose_mesh(dict, options.mesh);
  load_from(dict, *open_source(path, mesh, Buffers::kLowestRanks), mesh, options);
  return dict;
}

bool PendingSave::done() const {
  return job_->done();
}

void PendingSave::wait() const {
  if (const std::optional<std::string> failure = job_->outcome(/*interruptible=*/true)) {
    job_->mark_told();
    fail(*failure);
  }
}

}  // namespace shardkit::checkpoint
