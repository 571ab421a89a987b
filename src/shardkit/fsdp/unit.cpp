#include "shardkit/fsdp/unit.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/fsdp/engine.h"

namespace shardkit::fsdp {
namespace {

std::string merge_descriptions(std::string_view lower, std::string_view higher) {
  WireReader a(lower);
  WireReader b(higher);
  const int rank_a = a.get<int>();
  const int rank_b = b.get<int>();
  while (!a.done() || !b.done()) {
    const std::string_view line_a = a.done() ? "nothing more" : a.get_bytes();
    const std::string_view line_b = b.done() ? "nothing more" : b.get_bytes();
    if (line_a == line_b) continue;
    fail("fully_shard: the models differ: rank ", rank_a, " has ", line_a, " where rank ", rank_b,
         " has ", line_b, "; every rank must build the same model");
  }
  return std::string(lower);
}

}  // namespace

void Unit::check_same_everywhere(const Mesh& mesh, const std::vector<std::string>& lines,
                                 const std::string& problem) {
  Channel& channel = *mesh.state()->channel;
  channel.fail_together("fully_shard", [&] {
    if (!problem.empty()) fail(problem);
  });
  WireWriter out;
  out.put(mesh.rank());
  for (const std::string& line : lines) out.put_bytes(line);
  channel.combine("fully_shard", out.take(), merge_descriptions);
}

Unit::Unit(Mesh mesh, const UnitInit& init)
    : mesh_(std::move(mesh)),
      engine_(Engine::of(*init.host.value_or(mesh_).state())),
      own_(engine_->make_group(*mesh_.state(), init.type_name, init.params, init.options)) {
  if (own_->size() > 0) groups_.push_back(own_);
}

void Unit::set_params(const ParamList& params) {
  engine_->set_params(own_, params);
  std::erase(groups_, own_);
  if (own_->size() > 0) groups_.insert(groups_.begin(), own_);
}

void Unit::set_children(const Children& children) {
  children_.assign(children.begin(), children.end());
  for (const auto& [path, child] : children)
    child->place_under(nested_ ? name() + '.' + path : path);
}

Children Unit::children() const {
  Children living;
  for (const auto& [path, weak] : children_) {
    if (auto child = weak.lock()) living.emplace_back(path, std::move(child));
  }
  return living;
}

void Unit::set_tied_owners(const std::vector<std::shared_ptr<Unit>>& owners) {
  std::erase_if(groups_, [&](const auto& group) { return group != own_; });
  for (const auto& owner : owners) {
    if (owner->engine_ != engine_) {
      fail("fully_shard: unit ", quote(name()), " shares a weight with unit ", quote(owner->name()),
           ", which is on another mesh");
    }
    if (std::ranges::find(groups_, owner->own_) == groups_.end()) groups_.push_back(owner->own_);
  }
}

void Unit::place_under(const std::string& path) {
  nested_ = true;
  own_->set_name(path);
  for (const auto& [child_path, child] : children()) child->place_under(path + '.' + child_path);
}

void Unit::for_each(bool recurse, const std::function<void(Unit&)>& visit) {
  visit(*this);
  if (!recurse) return;
  for (const auto& [path, child] : children()) child->for_each(true, visit);
}

Groups Unit::groups_in_tree() const {
  Groups groups;
  std::unordered_set<const ParamGroup*> seen;
  std::vector<std::shared_ptr<const Unit>> units = {shared_from_this()};
  for (size_t i = 0; i < units.size(); ++i) {
    for (const auto& [path, child] : units[i]->children()) units.push_back(child);
    if (units[i]->engine_ != engine_) continue;
    for (const auto& group : units[i]->groups_) {
      if (seen.insert(group.get()).second) groups.push_back(group);
    }
  }
  return groups;
}

std::vector<at::Tensor> Unit::sharded_params() const {
  std::vector<at::Tensor> params;
  for (const auto& group : groups_) {
    for (size_t i = 0; i < group->size(); ++i) params.push_back(group->shards[i].tensor());
  }
  return params;
}

void Unit::reset_iter_state() {
  for_each(/*recurse=*/true, [](Unit& unit) { unit.engine_->recover(); });
  // Ranks that have not failed are opening their next pass. That fails on meeting this call, which
  // brings them here too.
  while (true) {
    try {
      return mesh_.state()->channel->barrier("reset_iter_state");
    } catch (const PeerError&) {
      throw;
    } catch (const Error&) {
      continue;
    }
  }
}

void Unit::finish_backward() {
  // The first call serves all units on this one's mesh.
  for_each(/*recurse=*/true, [](Unit& unit) { unit.engine_->finish_backward(unit); });
}

void Unit::set_memory_budget(int64_t bytes) {
  if (bytes < 0) fail("set_memory_budget: expected 0 or more bytes, found ", bytes);
  if (nested_) fail("set_memory_budget: call it on the outermost unit, not on ", quote(name()));
  memory_budget_ = bytes;
  for (const auto& group : groups_in_tree()) group->unsharded.kept_by_budget = false;
}

int Unit::prefetch_in_tree() const {
  if (prefetch == 0) return 0;
  int most = prefetch;
  for (const auto& [path, child] : children()) most = std::max(most, child->prefetch_in_tree());
  return most;
}

const std::shared_ptr<schedule::Schedule>& Unit::schedule(const ScheduleKey& key) {
  std::shared_ptr<schedule::Schedule>& found = schedules_[key];
  if (!found) found = std::make_shared<schedule::Schedule>();
  return found;
}

}  // namespace shardkit::fsdp
