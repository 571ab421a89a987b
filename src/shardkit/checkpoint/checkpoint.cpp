#include "shardkit/checkpoint/checkpoint.h"

#include <iostream>

#include "shardkit/checkpoint/read.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/comm/mesh_state.h"

namespace shardkit::checkpoint {

Mesh choose_mesh(const State& state, const Options& options) {
  if (options.mesh) return *options.mesh;
  if (std::optional<Mesh> mesh = find_mesh(state)) return *std::move(mesh);
  return comm::default_mesh();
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

void save(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options);
  for (const std::string& warning : Saver::of(mesh).save(task_for(state, mesh, path))) {
    warn(options, mesh, "save: " + warning);
  }
}

PendingSave async_save(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options);
  return PendingSave(Saver::of(mesh).start(task_for(state, mesh, path)));
}

void load(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options);
  load_from(state, *open_source(path, mesh), mesh, options);
}

StateDict read(const std::string& path, const std::vector<std::string>& keys,
               const Options& options) {
  StateDict dict;
  for (const std::string& key : keys) dict.tree.as_dict().set(key, {});
  load(dict, path, options);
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
