#include "shardkit/fsdp/forward_pass.h"

#include <algorithm>
#include <utility>

#include "shardkit/fsdp/internal_scope.h"
#include "shardkit/schedule/budget.h"

namespace shardkit::fsdp {

ForwardPass::ForwardPass(GroupRegistry& registry, Unit& root, comm::GatherFor purpose,
                         Caller caller)
    : registry_(registry),
      root_(root.weak_from_this()),
      with_gradients_(purpose == comm::GatherFor::kForward) {
  const InternalScope internal;
  const bool for_user = purpose == comm::GatherFor::kUser;
  PassHeader header{.purpose = purpose};
  std::string signature;
  Groups groups;
  bool any_kept = false;
  header.noting_problems(*registry.mesh().channel, [&] {
    if (root.before_pass) root.before_pass(caller);
    groups = for_user ? root.groups() : root.groups_in_tree();
    header.flags = registry.blank_flags();
    for (const auto& group : groups) {
      const ShardStore::Changes found = group->inspect(signature);
      header.writes += group->unsharded.take_write_record();
      header.flags[group->flag(ParamGroup::kReplaced)] = found.replaced;
      header.flags[group->flag(ParamGroup::kOutdated)] = found.edited;
      any_kept |= group->unsharded.is_kept() && !found.edited;
      inspected_groups_.insert(group->id());
    }
  });
  header.signature = std::hash<std::string>{}(signature);
  header.prefetch = root.prefetch_in_tree();
  executor_ = std::make_unique<PassExecutor>(
      registry,
      concat(for_user ? "unshard" : "forward", " of unit ", quote(root.name()), " #", root.id()),
      std::move(header),
      for_user ? nullptr : root.schedule({ScheduleKey::kForward, any_kept ? 1 : 0}),
      [&](const PassFlags& flags) { prepare(groups, flags); });
  root.for_each(/*recurse=*/true, [&](Unit& unit) {
    if (&unit.engine() == &root.engine()) admitted_units_.insert(unit.id());
  });
}

/// All ranks have arrived, so none is reading what another has published.
void ForwardPass::prepare(const Groups& groups, const PassFlags& flags) {
  Groups first_seen;
  bool adopted = false;
  c10::SmallVector<Channel*, 2> published;
  for (const auto& group : groups) {
    UnshardedParams& unsharded = group->unsharded;
    if (unsharded.resting_view() == View::kUnshardedAttributes)
      unsharded_before_.insert(group->id());
    if (!unsharded.is_kept() || flags[group->flag(ParamGroup::kOutdated)]) unsharded.drop();
    group->shards.acknowledge_edits();
    if (flags[group->flag(ParamGroup::kReplaced)]) {
      if (group->shards.awaits_first_pass()) first_seen.push_back(group);
      group->adopt();
      adopted = true;
    }
    if (!unsharded.is_gathered()) {
      unsharded.end_hold();
      group->shards.publish();
    }
    Channel* channel = group->shards.mesh().channel.get();
    if (group->shards.gathers_locally() && std::ranges::count(published, channel) == 0) {
      published.push_back(channel);
    }
    group->shards.watch_memory(true);
  }
  if (adopted) registry_.mesh().channel->barrier("adopting shards");
  for (Channel* channel : published) channel->barrier("publishing shards");
  const bool drawn = !first_seen.empty() && registry_.has_drawn_since_sharding();
  for (const auto& group : first_seen) group->shards.check_shards_differ(drawn);
}

void ForwardPass::admit(Unit& unit, Caller caller) {
  if (admitted_units_.insert(unit.id()).second && unit.before_pass) {
    const InternalScope internal;
    unit.before_pass(caller);
  }
  for (const auto& group : unit.groups()) {
    if (!inspected_groups_.insert(group->id()).second) continue;
    const InternalScope internal;
    executor_->invalidate_prefetches(*group);
    std::string signature;
    const bool replaced = group->inspect(signature).replaced;
    group->shards.acknowledge_edits();
    if (!replaced) continue;
    // The barrier throws unless every rank is making this call.
    executor_->wait_for_reductions();
    registry_.mesh().channel->barrier(concat("the first call of unit ", quote(group->name())));
    group->adopt();
  }
}

Call::Use ForwardPass::use(const std::shared_ptr<ParamGroup>& group, const Call& call,
                           bool with_gradients) {
  Call::Use use{.group = group, .unsharded_before = unsharded_before_.contains(group->id())};
  if (with_gradients) {
    Calls& calls = calls_[group->id()];
    calls = {calls.count + 1, call.begin};
    use.first = calls.count == 1;
  }
  return use;
}

/// FSDP2 leaves a unit unsharded if it is not to reshard, or if it is a list whose other modules
/// have yet to run. Programs then compute with its weights, and tell by their type how to.
void ForwardPass::end_call(const RunningCall& running, const Outputs& outputs, bool needed,
                           bool outermost) {
  const bool reshards = running.unit->reshards_after_forward();
  for (const auto& group : running.groups) {
    if (reshards && !outputs.stay_unsharded) {
      if (group.get() != &running.unit->group()) continue;
      // A unit that is tied to this one and stays unsharded does so in any order of calls.
      const auto earlier = left_unsharded_.find(group->id());
      if (earlier != left_unsharded_.end() && earlier->second.shown) continue;
      group->unsharded.set_resting_view(View::kSharded);
      left_unsharded_.erase(group->id());
      continue;
    }
    const bool backward_may_follow =
        with_gradients_ || at::GradMode::is_enabled() || unsharded_before_.contains(group->id());
    const bool kept = outputs.stay_unsharded || group->unsharded.kept_by_budget;
    group->unsharded.set_resting_view(View::kUnsharded);
    LeftUnsharded& left = left_unsharded_[group->id()];
    left.group = group;
    left.shown |= backward_may_follow && (!reshards || outermost);
    left.needed |= needed || (backward_may_follow && kept);
  }
}

void ForwardPass::reshard_or_show(bool failed) {
  for (const auto& [id, left] : std::exchange(left_unsharded_, {})) {
    UnshardedParams& unsharded = left.group->unsharded;
    if (unsharded.resting_view() != View::kUnsharded) continue;  // The user has resharded it.
    unsharded.set_resting_view(left.shown && !failed ? View::kUnshardedAttributes : View::kSharded);
    if (failed || (!left.shown && !left.needed)) unsharded.release();
  }
}

PassFlags ForwardPass::close() {
  const InternalScope internal;
  closed_ = registry_.living();
  PassFlags flags = registry_.blank_flags();
  reshard_or_show(/*failed=*/false);
  flag_writes(closed_, flags);
  return executor_->is_over() ? flags : executor_->close(flags);
}

void ForwardPass::commit(const PassFlags& flags) {
  const InternalScope internal;
  executor_.reset();
  for (const auto& group : closed_) {
    if (!group->unsharded.is_kept()) group->shards.watch_memory(false);
  }
  merge_writes(closed_, flags);
  for (const auto& group : closed_) {
    if (flags[group->flag(ParamGroup::kCalledAfterEdit)] &&
        flags[group->flag(ParamGroup::kCalledWithoutRegather)]) {
      fail("forward: some ranks wrote to their shards of unit ", quote(group->name()),
           " before they called it, and the others computed with the old values. Have every rank "
           "write, or write before the outermost call");
    }
  }
  if (const auto root = root_.lock(); root && root->memory_budget() > 0) spend_memory_budget(*root);
}

/// Chooses the groups that the next forward keeps for its backward.
void ForwardPass::spend_memory_budget(Unit& root) {
  std::vector<UnshardedParams*> choices;
  std::vector<schedule::Candidate> candidates;
  root.for_each(/*recurse=*/true, [&](Unit& unit) {
    // One that does not reshard is kept as it is.
    if (&unit.engine() != &root.engine() || !unit.reshards_after_forward()) return;
    if (const auto calls = calls_.extract(unit.id())) {
      choices.push_back(&unit.group().unsharded);
      candidates.push_back({choices.back()->bytes(), calls.mapped().count, calls.mapped().last});
    }
  });
  if (choices.empty()) return;  // No backward follows this forward.
  for (const auto& group : root.groups_in_tree()) group->unsharded.kept_by_budget = false;
  const std::vector<bool> kept = schedule::choose_kept(candidates, root.memory_budget());
  for (size_t i = 0; i < choices.size(); ++i) choices[i]->kept_by_budget = kept[i];
}

std::unique_ptr<PassExecutor> ForwardPass::abandon() {
  executor_->abandon();
  reshard_or_show(/*failed=*/true);
  return std::move(executor_);
}

}  // namespace shardkit::fsdp
