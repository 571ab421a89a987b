#include "shardkit/fsdp/pass_executor.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "shardkit/fsdp/internal_scope.h"
#include "shardkit/schedule/budget.h"

namespace shardkit::fsdp {
namespace {

using schedule::Op;

/// Adds the result's lifetime to a counter.
auto time_into(double& seconds) {
  return c10::make_scope_exit([&seconds, start = std::chrono::steady_clock::now()] {
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
}

}  // namespace

PassExecutor::PassExecutor(const GroupRegistry& registry, const std::string& operation,
                           PassHeader header, std::shared_ptr<schedule::Schedule> schedule,
                           const std::function<void(const PassFlags&)>& prepare)
    : registry_(registry),
      channel_(*registry.mesh().channel),
      transports_(registry.transports()),
      schedule_(schedule ? std::move(schedule) : std::make_shared<schedule::Schedule>()) {
  RECORD_USER_SCOPE("shardkit::open_pass");
  const auto is_alive = [&](const auto& line) { return retain(line.op.group) != nullptr; };
  if (std::ranges::all_of(schedule_->lines, is_alive)) header.schedule = schedule_->fingerprint();
  const PassHeader all = header.agree(channel_, operation);
  prepare(all.flags);
  purpose_ = all.purpose;
  const bool backward = purpose_ == comm::GatherFor::kBackward;
  if (!backward) {
    for (const auto& transport : transports_) transport->follow_edits();
  }
  std::vector<int64_t> sizes;
  for (const auto& line :
       all.schedule == 0 ? std::span<const schedule::Schedule::Line>() : schedule_->lines) {
    if (line.op.kind == Op::Kind::kGather) sizes.push_back(bytes_of(line.op.group));
  }
  bucket_bytes_ = registry.mesh().device.is_cpu()
                      ? schedule::kBucketBytes
                      : schedule::bucket_bytes_on_device(std::move(sizes));
  pass_.emplace(all.schedule == 0 ? schedule::Schedule() : *schedule_,
                schedule::Pass::Options{
                    "the schedule of " + operation,
                    backward ? schedule::Direction::kBackward : schedule::Direction::kForward,
                    all.prefetch, bucket_bytes_},
                channel_, static_cast<Executor&>(*this));
}

ParamGroup* PassExecutor::retain(uint32_t id) {
  std::shared_ptr<ParamGroup>& group = uses_[id].group;
  if (!group) group = registry_.find(id);
  return group.get();
}

bool PassExecutor::can_retry(const std::exception& error) const {
  return tensor::is_out_of_memory(error);
}

template <typename Action>
auto PassExecutor::ending_on_error(const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    if (!can_retry(error)) state_ = State::kOver;
    throw;
  }
}

void PassExecutor::need(Op op, const ParamGroup& group) {
  try {
    ending_on_error([&] { pass_->need(op); });
  } catch (const PeerError& error) {
    const bool gather = op.kind == Op::Kind::kGather || op.kind == Op::Kind::kRegather;
    throw PeerError(concat(
        error.what(), ". This rank was waiting for the ", gather ? "gather" : "reduction",
        " of unit ", quote(group.name()),
        ". A rank that is alive may have skipped that unit, and be waiting in a collective of your "
        "own: call the unit on every rank, or move that collective out of forward and backward"));
  }
}

std::unique_ptr<comm::Gather> PassExecutor::obtain(ParamGroup& group, comm::GatherFor local_purpose,
                                                   bool regather) {
  const bool local = group.shards.gathers_locally();
  if (regather || !local)
    need({regather ? Op::Kind::kRegather : Op::Kind::kGather, group.id()}, group);
  if (regather) {
    Use& use = uses_[group.id()];
    use.asked_for_regather = true;
    use.gathers = std::max(use.gathers, Gathers::kStale);
  }
  return local ? group.start_gather(local_purpose) : std::move(reached_);
}

bool PassExecutor::must_regather(ParamGroup& group) {
  Use& use = uses_[group.id()];
  // In backward the program can hardly mean an edit, and penalties on weights make many aliases.
  const bool backward = purpose_ == comm::GatherFor::kBackward;
  const bool edited = group.shards.was_edited();
  use.called = !backward;
  use.called_after_edit |= edited && !backward;
  return edited || (!backward && group.shards.was_aliased()) || use.gathers == Gathers::kStale ||
         (use.gathers == Gathers::kRegathered && !group.unsharded.is_gathered());
}

void PassExecutor::fill(ParamGroup& group, bool regather) {
  const InternalScope internal;
  const auto timer = time_into(group.costs.gather_seconds);
  RECORD_USER_SCOPE("shardkit::gather " + group.name());
  group.unsharded.fill(*obtain(group, purpose_, regather));
  if (regather) uses_[group.id()].gathers = Gathers::kRegathered;
}

void PassExecutor::gather_current(ParamGroup& group) {
  const bool regather = must_regather(group);
  if (regather || !group.unsharded.is_gathered()) fill(group, regather);
  if (regather || purpose_ == comm::GatherFor::kBackward) return;
  const InternalScope internal;
  if (!group.unsharded.differ_from_shards(/*all=*/false)) return;
  uses_[group.id()].called_after_edit = true;
  fill(group, /*regather=*/true);
}

void PassExecutor::gather(ParamGroup& group) {
  if (!group.unsharded.is_gathered()) fill(group, must_regather(group));
}

std::vector<at::Tensor> PassExecutor::gather_copies(ParamGroup& group) {
  const InternalScope internal;
  const auto timer = time_into(group.costs.gather_seconds);
  RECORD_USER_SCOPE("shardkit::gather " + group.name());
  const bool regather = must_regather(group) ||
                        (purpose_ != comm::GatherFor::kBackward && group.shards.may_be_edited());
  if (group.unsharded.is_gathered() && !regather) return group.unsharded.copies(nullptr);
  return group.unsharded.copies(obtain(group, comm::GatherFor::kUser, regather).get());
}

void PassExecutor::reduce(ParamGroup& group) {
  if (!group.gradients.needs_reduce()) return;
  const auto timer = time_into(group.costs.reduce_seconds);
  RECORD_USER_SCOPE("shardkit::reduce " + group.name());
  const bool across = group.gradients.reduces_across_replicas();
  need({across ? Op::Kind::kReduce : Op::Kind::kReduceWithinReplica, group.id()}, group);
}

PassFlags PassExecutor::close(PassFlags flags) {
  const InternalScope internal;
  const bool abandoned = state_ == State::kAbandoned;
  for (const auto& [id, use] : uses_) {
    const ParamGroup* group = abandoned || !use.called ? nullptr : retain(id);
    if (group == nullptr) continue;
    flags[group->flag(ParamGroup::kCalledAfterEdit)] = use.called_after_edit;
    flags[group->flag(ParamGroup::kCalledWithoutRegather)] = !use.asked_for_regather;
  }
  // What is left to wait for is the last reduction.
  double unattributed = 0;
  const auto timer = time_into(last_reduced_ ? last_reduced_->costs.reduce_seconds : unattributed);
  RECORD_USER_SCOPE("shardkit::close_pass");
  schedule::Pass::Outcome outcome = ending_on_error([&] { return pass_->finish(flags); });
  state_ = State::kOver;
  if (!abandoned) *schedule_ = std::move(outcome.schedule);
  return std::move(outcome.flags);
}

void PassExecutor::abandon() {
  if (!is_over()) state_ = State::kAbandoned;
  for (const auto& transport : transports_) transport->forget_targets();
}

void PassExecutor::drain_shared_memory(const comm::Transport* next) {
  for (const auto& transport : transports_) {
    if (transport.get() != next && transport->gathers_locally()) transport->wait_for_reductions();
  }
}

void PassExecutor::turn_to(const ParamGroup& group) {
  const ShardStore& shards = group.shards;
  drain_shared_memory(shards.has_custom_collectives() ? nullptr : shards.mesh().transport.get());
  // Also before a start, since they must still go first if `reach` ran out of memory.
  for (const auto& transport : transports_) transport->send_reductions(bucket_bytes_);
}

void PassExecutor::start(size_t line, Op op) {
  ParamGroup* group = retain(op.group);
  if (group == nullptr) fail("another rank is running a sharded model that this rank has dropped");
  const InternalScope internal;
  turn_to(*group);
  switch (op.kind) {
    case Op::Kind::kGather:
      if (const MeshContext& mesh = group->shards.mesh();
          !mesh.device.is_cpu() && group->shards.may_be_edited()) {
        mesh.transport->follow_edits();
      }
      in_flight_[line] = group->start_gather(purpose_);
      return;
    case Op::Kind::kRegather:
      return start_regather(line, *group);
    case Op::Kind::kReduce:
    case Op::Kind::kReduceWithinReplica:
      group->costs.bytes_reduced += group->gradients.start_reduce(
          op.kind == Op::Kind::kReduce, /*contribute=*/state_ != State::kAbandoned);
      ++group->costs.reductions;
      last_reduced_ = group;
  }
}

void PassExecutor::start_regather(size_t line, ParamGroup& group) {
  if (group.shards.may_be_edited()) invalidate_prefetches(group);
  if (group.shards.gathers_locally()) {
    wait_for_reductions();
    group.unsharded.notice_writes();
    const std::string operation = concat("gathering unit ", quote(group.name()), " afresh");
    Channel& channel = *group.shards.mesh().channel;
    channel.barrier(operation);
    channel.fail_together(operation, [&] { group.shards.take_edits(); });
    return;
  }
  group.shards.take_edits();
  group.shards.mesh().transport->follow_edits();
  // Slices that were kept for backward are as old as the forward.
  const auto purpose =
      purpose_ == comm::GatherFor::kBackward ? comm::GatherFor::kInference : purpose_;
  // If sending runs out of memory, only that is done again.
  if (!in_flight_.contains(line)) in_flight_[line] = group.start_gather(purpose);
  send_gathers();
}

void PassExecutor::send_gathers() {
  const InternalScope internal;
  RECORD_USER_SCOPE("shardkit::send_gathers");
  for (const auto& transport : transports_) transport->send_gathers();
}

void PassExecutor::reach(size_t line, Op op, bool wanted) {
  const InternalScope internal;
  turn_to(*retain(op.group));
  auto gather = in_flight_.extract(line);
  if (!gather) return;
  gather.mapped()->wait();
  if (wanted) reached_ = std::move(gather.mapped());
}

void PassExecutor::wait_for_reductions() {
  const InternalScope internal;
  drain_shared_memory(transports_.front().get());
  for (const auto& transport : transports_) transport->wait_for_reductions();
}

}  // namespace shardkit::fsdp
