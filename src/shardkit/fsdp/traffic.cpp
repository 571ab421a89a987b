#include "shardkit/fsdp/traffic.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "shardkit/base/wire.h"

namespace shardkit::fsdp {
namespace {

using schedule::Op;

/// What the ranks tell each other to open a pass.
struct Greeting {
  uint64_t signature = 0;
  uint64_t script = 0;  ///< 0 if the ranks do not all have the same one.
  int prefetch = 0;
  comm::GatherFor purpose = comm::GatherFor::kForward;
  std::string stale;  ///< A flag for each inspected group, or empty if none is set.
  std::string problem;

  static Greeting read(std::string_view bytes) {
    WireReader in(bytes);
    return {in.get<uint64_t>(),        in.get<uint64_t>(),          in.get<int>(),
            in.get<comm::GatherFor>(), std::string(in.get_bytes()), std::string(in.get_bytes())};
  }

  [[nodiscard]] std::string write() const {
    return WireWriter()
        .put(signature)
        .put(script)
        .put(prefetch)
        .put(purpose)
        .put_bytes(stale)
        .put_bytes(problem)
        .take();
  }

  static std::string merge(std::string_view lower, std::string_view higher) {
    Greeting a = read(lower);
    const Greeting b = read(higher);
    if (a.problem.empty()) a.problem = b.problem;
    if (a.problem.empty() && a.signature != b.signature) {
      a.problem =
          "ranks differ in which parameters require gradients, in their dtypes, or in the units "
          "that they still hold";
    }
    if (a.script != b.script) a.script = 0;
    a.prefetch = std::min(a.prefetch, b.prefetch);
    a.purpose = std::min(a.purpose, b.purpose);
    a.stale.resize(std::max(a.stale.size(), b.stale.size()));
    for (size_t i = 0; i < b.stale.size(); ++i) a.stale[i] = std::max(a.stale[i], b.stale[i]);
    return a.write();
  }
};

/// Copies and casts of ours are no part of the user's graph, and their results outlive the call.
class OwnWork {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
};

/// Adds its lifetime to a counter.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  double& seconds_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Traffic::Traffic(Opening opening, Channel& channel, comm::Transport& transport,
                 FindGroup find_group)
    : channel_(channel),
      transport_(transport),
      find_group_(std::move(find_group)),
      purpose_(opening.purpose),
      script_(opening.script) {
  RECORD_USER_SCOPE("shardkit::open_pass");
  Greeting mine{.prefetch = opening.prefetch, .purpose = opening.purpose};
  const auto is_alive = [&](const auto& line) { return retain(line.op.group) != nullptr; };
  if (std::ranges::all_of(script_->lines, is_alive)) mine.script = script_->fingerprint();
  std::string signature;
  try {
    for (size_t i = 0; i < opening.inspected.size(); ++i) {
      if (!opening.inspected[i]->inspect(signature)) continue;
      mine.stale.resize(opening.inspected.size());
      mine.stale[i] = 1;
    }
  } catch (const std::exception& error) {
    mine.problem = concat("rank ", channel_.rank(), ": ", error.what());
  }
  mine.signature = std::hash<std::string>{}(signature);

  const Greeting all =
      Greeting::read(channel_.combine(opening.operation, mine.write(), Greeting::merge));
  if (!all.problem.empty()) fail(opening.operation, ": ", all.problem);
  if (!all.stale.empty()) adopt(opening, all.stale);
  purpose_ = all.purpose;
  const bool backward = purpose_ == comm::GatherFor::kBackward;
  pass_.emplace(all.script == 0 ? schedule::Script() : *script_,
                schedule::Pass::Options{
                    "the course of " + opening.operation,
                    backward ? schedule::Direction::kBackward : schedule::Direction::kForward,
                    all.prefetch, comm::kBucketBytes},
                channel_, static_cast<Performer&>(*this));
}

void Traffic::adopt(const Opening& opening, const std::string& stale) {
  for (size_t i = 0; i < stale.size(); ++i) {
    if (stale[i] != 0) opening.inspected[i]->adopt();
  }
  // Over shared memory, other ranks will read what this one has just written.
  channel_.barrier(opening.operation);
}

Group* Traffic::retain(uint32_t id) {
  std::shared_ptr<Group>& group = groups_[id];
  if (!group) group = find_group_(id);
  return group.get();
}

std::unique_ptr<comm::Gather> Traffic::obtain(Group& group, comm::GatherFor local_purpose) {
  if (transport_.gathers_locally()) return group.start_gather(local_purpose);
  need({Op::Kind::kGather, group.id()});
  return std::move(reached_);
}

void Traffic::gather(Group& group) {
  if (group.is_gathered()) return;
  const OwnWork own_work;
  const Stopwatch stopwatch(group.costs.gather_seconds);
  RECORD_USER_SCOPE("shardkit::gather " + group.name());
  group.fill(*obtain(group, purpose_));
}

std::vector<at::Tensor> Traffic::gather_copies(Group& group) {
  const OwnWork own_work;
  const Stopwatch stopwatch(group.costs.gather_seconds);
  RECORD_USER_SCOPE("shardkit::gather " + group.name());
  return group.copies(group.is_gathered() ? nullptr : obtain(group, comm::GatherFor::kUser).get());
}

void Traffic::reduce(Group& group) {
  if (!group.needs_reduce()) return;
  const Stopwatch stopwatch(group.costs.reduce_seconds);
  RECORD_USER_SCOPE("shardkit::reduce " + group.name());
  need({group.settings.across_replicas ? Op::Kind::kReduce : Op::Kind::kReduceWithinReplica,
        group.id()});
}

template <typename Action>
auto Traffic::ending_on_error(const Action& action) {
  try {
    return action();
  } catch (const Error&) {
    over_ = true;
    throw;
  }
}

void Traffic::need(Op op) {
  ending_on_error([&] { pass_->need(op); });
}

std::vector<bool> Traffic::close(const std::vector<bool>& marks) {
  const OwnWork own_work;
  // What is left to wait for is the last reduction.
  double unattributed = 0;
  const Stopwatch stopwatch(last_reduced_ ? last_reduced_->costs.reduce_seconds : unattributed);
  RECORD_USER_SCOPE("shardkit::close_pass");
  schedule::Pass::Outcome outcome = ending_on_error([&] { return pass_->finish(marks); });
  over_ = true;
  if (!abandoned_) *script_ = std::move(outcome.script);
  return std::move(outcome.marks);
}

void Traffic::abandon() {
  abandoned_ = true;
  transport_.forget_targets();
}

void Traffic::start(size_t line, Op op) {
  Group* group = retain(op.group);
  if (group == nullptr) fail("another rank is running a sharded model that this rank has dropped");
  const OwnWork own_work;
  transport_.send_reductions();  // If `reach` ran out of memory, they must still go first.
  if (op.kind == Op::Kind::kGather) {
    gathers_[line] = group->start_gather(purpose_);
  } else {
    group->start_reduce(op.kind == Op::Kind::kReduce, /*contribute=*/!abandoned_);
    last_reduced_ = group;
  }
}

void Traffic::send_gathers() {
  const OwnWork own_work;
  RECORD_USER_SCOPE("shardkit::send_gathers");
  transport_.send_gathers();
}

void Traffic::reach(size_t line, Op op, bool wanted) {
  const OwnWork own_work;
  transport_.send_reductions();
  if (op.kind != Op::Kind::kGather) return;
  std::unique_ptr<comm::Gather> gather = std::move(gathers_.extract(line).mapped());
  gather->wait();
  if (wanted) reached_ = std::move(gather);
}

void Traffic::settle() {
  const OwnWork own_work;
  transport_.settle();
}

}  // namespace shardkit::fsdp
