#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/fsdp/group_registry.h"
#include "shardkit/schedule/pass.h"

namespace shardkit::fsdp {

class Engine;

/// The nearest units inside one, by path.
using Children = std::vector<std::pair<std::string, std::shared_ptr<Unit>>>;

enum class Caller : uint8_t {
  kForward,
  kUnshard,
  kCompiledGraph,  ///< Its guards have passed, so the parameters may no longer change.
};

struct UnitInit {
  std::string type_name;
  ParamList params;
  GroupOptions options;
  /// A mesh around the unit's own, whose passes it is to share. See GroupRegistry.
  std::optional<Mesh> host;
};

/// What tells apart the passes of one unit that run different collectives.
struct ScheduleKey {
  enum Kind : uint8_t { kForward, kBackward, kFinishBackward };

  Kind kind = kForward;
  // How many groups are still unsharded, skip their reduction, and skip only its all-reduce. A
  // forward notes only whether there are any.
  int64_t kept = 0;
  int64_t without_sync = 0;
  int64_t within_replica = 0;

  auto operator<=>(const ScheduleKey&) const = default;
};

/// What one `fully_shard` call makes. The module owns it, and it holds no module.
class Unit : public std::enable_shared_from_this<Unit> {
 public:
  /// Every rank must call it; if their parameters differ, all throw. They must be sharded
  /// already, or be on the meta device.
  Unit(Mesh mesh, const UnitInit& init);

  /// Throws on every rank unless all would make the same unit. A front calls it before it changes
  /// the module. `lines` describe the parameters, and `problem` is what this rank found wrong.
  static void check_same_everywhere(const Mesh& mesh, const std::vector<std::string>& lines,
                                    const std::string& problem);

  /// For a module that has gained or lost parameters. Every rank must call it.
  void set_params(const ParamList& params);
  void set_children(const Children& children);

  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] uint32_t id() const { return own_->id(); }
  /// Its path in the outermost unit, or that one's type.
  [[nodiscard]] const std::string& name() const { return own_->name(); }
  [[nodiscard]] ParamGroup& group() const { return *own_; }
  /// What a call needs gathered: its own group, and those that own weights tied to its modules.
  [[nodiscard]] const Groups& groups() const { return groups_; }
  /// The same for this unit and all inside it on its mesh, each once.
  [[nodiscard]] Groups groups_in_tree() const;
  [[nodiscard]] int prefetch_in_tree() const;

  /// Of its groups, in order.
  [[nodiscard]] std::vector<at::Tensor> sharded_params() const;
  [[nodiscard]] bool is_nested() const { return nested_; }

  /// Brings the ranks back in step after an exception on any of them. Every rank must call it.
  void reset_iter_state();

  /// Completes the gradients that backwards without sync have left, and reshards, as far as the
  /// settings now ask for that. Every rank must call it.
  void finish_backward();

  /// Lets the forwards that begin at this unit keep so many bytes gathered for their backward.
  void set_memory_budget(int64_t bytes);
  [[nodiscard]] int64_t memory_budget() const { return memory_budget_; }

  /// Has calls of this unit gather these units' parameters too, and no others'.
  void set_tied_owners(const std::vector<std::shared_ptr<Unit>>& owners);
  void for_each(bool recurse, const std::function<void(Unit&)>& visit);

  /// Unless the user has chosen, all but the outermost unit do.
  [[nodiscard]] bool reshards_after_forward() const {
    return reshard_after_forward.value_or(nested_);
  }

  /// Of the passes that begin at this unit.
  const std::shared_ptr<schedule::Schedule>& schedule(const ScheduleKey& key);

  /// Lets the front follow changes to the modules of this unit and those inside it. What it throws
  /// is thrown on every rank.
  std::function<void(Caller)> before_pass;
  std::optional<bool> reshard_after_forward;
  bool gather_in_backward = true;
  int prefetch = 1;
  std::weak_ptr<Unit> compiled_root;  ///< Of the last compiled forward that gathered it.

 private:
  [[nodiscard]] Children children() const;
  void place_under(const std::string& path);

  Mesh mesh_;
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<ParamGroup> own_;
  Groups groups_;
  /// Weak, since the user may take a module out of the model.
  std::vector<std::pair<std::string, std::weak_ptr<Unit>>> children_;
  std::map<ScheduleKey, std::shared_ptr<schedule::Schedule>> schedules_;
  int64_t memory_budget_ = 0;
  bool nested_ = false;
};

}  // namespace shardkit::fsdp
