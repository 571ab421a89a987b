#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint/manager.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/store/step_keeper.h"

namespace shardkit::checkpoint {

/// What the Managers of both fronts do, apart from describing and restoring their objects. The
/// rules are those in manager.h.
class Run {
 public:
  Run(const std::string& root, Mesh mesh, ManagerOptions options);

  store::NewestStep open_newest();
  /// It sets the task's path.
  void save(SaveTask task, int64_t step, const Manager::Metrics& metrics);
  /// `save_step` must call `save` for this step.
  bool save_if_terminated(int64_t step, const std::function<void()>& save_step);
  void wait();

  [[nodiscard]] std::vector<int64_t> steps() const;
  [[nodiscard]] std::optional<int64_t> best_step() const;
  [[nodiscard]] std::string path(int64_t step) const;

  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  [[nodiscard]] const ManagerOptions& options() const { return options_; }

 private:
  std::string root_;
  Mesh mesh_;
  ManagerOptions options_;
  std::shared_ptr<store::StepKeeper> keeper_;  ///< Shared with the thread of a running save.
  std::optional<int64_t> last_saved_;
  std::shared_ptr<SaveJob> last_job_;
  std::shared_ptr<void> sigterm_handler_;
};

}  // namespace shardkit::checkpoint
