// How a forward pass opens and closes.
#include <ATen/Context.h>

#include <algorithm>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/fsdp/engine.h"
#include "shardkit/fsdp/own_work.h"

namespace shardkit::fsdp {

uint64_t Engine::random_state() const {
  const OwnWork own_work;
  uint64_t digest = 0;
  for (const at::Device device : {at::Device(at::kCPU), site_.device}) {
    const at::Tensor state = at::globalContext().defaultGenerator(device).get_state();
    digest = 31 * digest + checksum(state.const_data_ptr(), state.nbytes());
  }
  return digest;
}

void Engine::open_forward(Unit& root, comm::GatherFor purpose, Caller caller) {
  const OwnWork own_work;
  if (phase_ == Phase::kBackward) abandon_backward();
  close_failed_pass();
  const bool for_user = purpose == comm::GatherFor::kUser;
  Traffic::Report report;
  Groups groups;
  report.noting_problems(*site_.channel, [&] {
    if (root.before_pass) root.before_pass(caller);
    groups = for_user ? root.groups() : root.groups_in_tree();
    report.marks.resize(next_mark_);
    for (const auto& group : groups) {
      const Group::Findings found = group->inspect(report.signature);
      report.writes += group->take_write_record();
      report.marks[group->mark(Group::kReplaced)] = found.replaced;
      report.marks[group->mark(Group::kOutdated)] = found.outdated;
    }
  });
  const bool any_kept = std::ranges::any_of(groups, [&](const auto& group) {
    return group->is_kept() && !report.marks[group->mark(Group::kOutdated)];
  });
  open({.operation = concat(for_user ? "unshard" : "forward", " of unit ", quote(root.name()), " #",
                            root.id()),
        .purpose = purpose,
        .prefetch = root.prefetch_in_tree(),
        .script = for_user ? std::make_shared<schedule::Script>()
                           : root.script({Unit::Course::kForward, any_kept ? 1 : 0}),
        .report = std::move(report),
        .prepare = [&](const Marks& marks) { prepare_forward(groups, marks); }});
  phase_ = Phase::kForward;
  root_ = root.weak_from_this();
  forward_has_gradients_ = purpose == comm::GatherFor::kForward;
  root.for_each(/*recurse=*/true, [&](Unit& unit) {
    if (&unit.engine() == this) unit.last_pass = pass_number_;
  });
  for (const auto& group : groups) group->last_inspected = pass_number_;
}

/// All ranks have arrived, so none reads what another has published.
void Engine::prepare_forward(const Groups& groups, const Marks& marks) {
  shown_before_.clear();
  Groups first_seen;
  bool adopted = false;
  for (const auto& group : groups) {
    if (group->resting_view() == View::kWholeAttributes) shown_before_.insert(group->id());
    if (!group->is_kept() || marks[group->mark(Group::kOutdated)]) group->drop_wholes();
    if (marks[group->mark(Group::kReplaced)]) {
      if (!group->is_trusted()) first_seen.push_back(group);
      group->adopt();
      adopted = true;
    }
    if (!group->is_gathered()) {
      group->end_hold();
      group->publish();
    }
    group->watch_memory();
  }
  if (adopted || site_.transport->gathers_locally()) site_.channel->barrier("publishing shards");
  const bool drawn = !first_seen.empty() && random_state() != random_state_when_sharded_;
  for (const auto& group : first_seen) group->check_shards_differ(drawn);
}

/// For a unit that is called inside another without being part of it.
void Engine::admit(Unit& unit, Caller caller) {
  if (phase_ != Phase::kForward) return;
  const OwnWork own_work;
  if (std::exchange(unit.last_pass, pass_number_) != pass_number_ && unit.before_pass) {
    unit.before_pass(caller);
  }
  for (const auto& group : unit.groups()) {
    if (std::exchange(group->last_inspected, pass_number_) == pass_number_) continue;
    traffic_->distrust_gathers_of(*group);
    if (std::string signature; !group->inspect(signature).replaced) continue;
    // It is called alike on every rank, or the channel says that it is not.
    site_.transport->settle();
    site_.channel->barrier(concat("the first call of unit ", quote(group->name())));
    group->adopt();
  }
}

/// FSDP2 leaves a unit unsharded if it is not to reshard, or if it is a list whose other modules
/// have yet to run. Programs then compute with its weights, and tell by their type how to.
void Engine::decide_on_staying(const Running& running, const Outputs& outputs, bool needed) {
  const Unit& unit = *running.unit;
  const bool reshards = unit.reshards_after_forward();
  for (const auto& group : running.groups) {
    if (reshards && !outputs.stay_gathered) {
      if (group.get() != &unit.group()) continue;
      // A unit that is tied to this one and stays unsharded does so in any order of calls.
      const auto earlier = staying_.find(group->id());
      if (earlier != staying_.end() && earlier->second.shown) continue;
      group->set_resting_view(View::kLeaves);
      staying_.erase(group->id());
      continue;
    }
    const bool backward_may_follow =
        forward_has_gradients_ || at::GradMode::is_enabled() || shown_before_.contains(group->id());
    const bool shown = backward_may_follow && (!reshards || forward_stack_.size() == 1);
    group->set_resting_view(View::kWholes);
    Staying& staying = staying_[group->id()];
    staying = {group, shown || staying.shown,
               needed || staying.needed ||
                   (backward_may_follow && (outputs.stay_gathered || group->kept_by_budget))};
  }
}

void Engine::end_staying() {
  shown_before_.clear();
  for (const auto& [id, staying] : std::exchange(staying_, {})) {
    Group& group = *staying.group;
    if (group.resting_view() != View::kWholes) continue;  // The user has resharded it.
    const bool failed = phase_ == Phase::kFailed;
    group.set_resting_view(staying.shown && !failed ? View::kWholeAttributes : View::kLeaves);
    if (failed || (!staying.shown && !staying.needed)) group.release();
  }
}

void Engine::close_forward() {
  const OwnWork own_work;
  const Groups groups = living_groups();
  Marks marks(next_mark_);
  try {
    end_staying();
    mark_writes(groups, marks);
    if (!traffic_->is_over()) marks = traffic_->close(marks);
  } catch (...) {
    traffic_->abandon();
    phase_ = Phase::kFailed;
    throw;
  }
  traffic_.reset();
  phase_ = Phase::kIdle;
  for (const auto& group : groups) {
    if (!group->is_kept()) group->stop_watching_memory();
  }
  merge_writes(groups, marks);
  for (const auto& group : groups) {
    if (marks[group->mark(Group::kCalledAfterEdit)] && marks[group->mark(Group::kCalledUnaware)]) {
      fail("forward: some ranks wrote to their shards of unit ", quote(group->name()),
           " before they called it, and the others computed with the old values. Have every rank "
           "write, or write before the outermost call");
    }
  }
}

void Engine::mark_writes(const Groups& groups, Marks& marks) {
  for (const auto& group : groups) marks[group->mark(Group::kWholeWritten)] = group->find_writes();
}

void Engine::merge_writes(const Groups& groups, const Marks& marks) {
  const auto discard = [&] {
    for (const auto& group : groups) group->discard_writes();
  };
  if (marks[kFailedMark]) return discard();  // That rank takes no further part.
  try {
    for (const auto& group : groups) {
      if (marks[group->mark(Group::kWholeWritten)]) group->merge_writes();
    }
  } catch (...) {
    discard();
    throw;
  }
}

}  // namespace shardkit::fsdp
