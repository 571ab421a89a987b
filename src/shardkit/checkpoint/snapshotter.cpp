#include "shardkit/checkpoint/snapshotter.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/base/wire.h"
#include "shardkit/checkpoint/load.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/local/publish.h"

namespace shardkit::checkpoint {
namespace {

constexpr std::string_view kSnapshot = "snapshot";

/// How long a snapshot may hold training up, and a neighbour may stay silent. Ranks that do not
/// wait must not run into the timeout meanwhile.
std::chrono::milliseconds patience_of(const Mesh& mesh) {
  const std::chrono::milliseconds timeout = mesh.state()->timeout;
  constexpr std::chrono::milliseconds kLongest{20'000};
  return timeout.count() == 0 ? kLongest : std::min(kLongest, timeout / 4);
}

/// The reason of the lowest rank that has one.
std::string agree_on_trouble(const std::string& mine, Channel& channel) {
  return channel.combine(kSnapshot, mine.empty() ? "" : concat("rank ", channel.rank(), ": ", mine),
                         first_present);
}

}  // namespace

struct Snapshotter::Shared {
  Shared(const std::string& local, const std::string& root, const Mesh& mesh)
      : hosts(local, root, mesh.state()->address, patience_of(mesh), *mesh.state()->channel) {}

  store::local::Hosts hosts;
  store::local::Publisher publisher{hosts};
  Staging staging;
  std::shared_ptr<Channel> channel;
  // The last snapshot's.
  store::Snapshot snapshot;
  bool is_reserved = false;
  std::string trouble;
};

Snapshotter::Snapshotter(const std::string& local, std::string root,
                         std::shared_ptr<store::StepKeeper> keeper, Mesh mesh, Tell tell)
    : root_(std::move(root)),
      keeper_(std::move(keeper)),
      mesh_(std::move(mesh)),
      tell_(std::move(tell)),
      shared_(std::make_shared<Shared>(local, root_, mesh_)),
      last_{.rank = mesh_.rank(), .world_size = mesh_.size()},
      process_(getpid()) {}

Snapshotter::~Snapshotter() {
  if (job_ && process_ == getpid()) job_->outcome(/*interruptible=*/false);
}

const store::local::Hosts& Snapshotter::hosts() const {
  return shared_->hosts;
}

void Snapshotter::report_loss(int64_t step, const std::string& reason) {
  // A fault that lasts must not fill the log.
  if (!std::has_single_bit(++losses_)) return;
  tell_(concat("snapshot: step ", step, " has none",
               losses_ > 1 ? concat(", the last of ", losses_, " in a row") : "", ": ", reason));
}

bool Snapshotter::settle() {
  Channel& channel = *mesh_.state()->channel;
  const auto is_busy = [&] { return (job_ && !job_->done()) || copies_.use_count() > 1; };
  while (is_busy() && std::chrono::steady_clock::now() < deadline_) {
    poll_interrupt();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  if (channel.any(kSnapshot, is_busy())) return false;
  if (!std::exchange(job_, nullptr)) return true;

  if (const std::string trouble = agree_on_trouble(shared_->trouble, channel); !trouble.empty()) {
    report_loss(last_.step, trouble);
    return true;
  }
  confirmed_ = last_.id;
  losses_ = 0;
  try {
    if (!has_left_behind_ && last_.id != 0) leave_behind();
    if (std::exchange(has_unused_slots_, false)) hosts().remove_unused_slots();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    tell_(error.what());
  }
  return true;
}

void Snapshotter::write_lineage(const std::function<void(io::FileSystem&)>& first) {
  Channel& channel = *mesh_.state()->channel;
  store::WatchedFiles files(io::default_file_system(), channel, mesh_.state()->timeout);
  files.fail_together(kSnapshot, [&] {
    if (channel.rank() != 0) return;
    if (first) first(files);
    store::local::write_lineage(files, root_, lineage_);
  });
}

void Snapshotter::leave_behind() {
  keeper_->leave_behind(last_.step, *mesh_.state()->channel, has_loaded_from(root_));
  write_lineage([&](io::FileSystem& files) {
    lineage_.saved_step =
        store::StepFolders(root_, files).nearest_committed(last_.step).value_or(-1);
  });
  has_left_behind_ = true;
}

void Snapshotter::enter_step(int64_t step) {
  const bool goes_back = last_step_ && step < *last_step_;
  if (last_.attempt == 0 || goes_back) {
    Saver::of(mesh_).wait();  // Its failure is left for the next save to report.
    // A snapshot that is still under way will protect nothing, even if it is confirmed.
    if (goes_back) last_.attempt = last_.id = confirmed_ = 0;
    const std::string drawn = WireWriter().put(store::random_save_id()).take();
    lineage_ = {WireReader(mesh_.state()->channel->broadcast(kSnapshot, drawn)).get<uint64_t>(),
                confirmed_, confirmed_ == 0 ? -1 : lineage_.saved_step};
    write_lineage();
    last_.attempt = lineage_.attempt;
    has_left_behind_ = false;
  }
  last_step_ = step;
}

Snapshotter::ForSave Snapshotter::begin_save(int64_t step) {
  enter_step(step);
  has_left_behind_ = true;  // The save sees to that.
  if (last_.step != step || last_.id == 0) return {{lineage_.attempt, lineage_.base, step}};
  deadline_ = std::chrono::steady_clock::now() + hosts().patience();
  return {{lineage_.attempt, lineage_.base, step}, copies_};
}

std::string Snapshotter::stage(const State& state, bool may_differ) {
  struct NoRoom : Error {
    using Error::Error;
  };
  Shared& shared = *shared_;
  shared.is_reserved = false;
  const auto reserve = [&](int64_t size) {
    shared.is_reserved = true;
    try {
      return shared.publisher.reserve(size, confirmed_);
    } catch (const Error& error) {
      throw NoRoom(error.what());
    }
  };
  try {
    shared.snapshot =
        shared.staging.take(describe_to_save(state, mesh_.rank()),
                            {.copy_all = true, .may_differ = may_differ, .reserve = reserve});
  } catch (const NoRoom& error) {
    return error.what();
  }
  return "";
}

void Snapshotter::take(const State& state, int64_t step, bool may_differ) {
  Channel& channel = *mesh_.state()->channel;
  // The channel compares the operations, and so the steps.
  channel.fail_together(concat("the snapshot of step ", step), [&] {
    if (step < 0) fail("the step is negative");
  });
  try {
    enter_step(step);
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    return report_loss(step, error.what());
  }
  if (!settle())
    return report_loss(step, concat("that of step ", last_.step, " is still being copied"));
  copies_.reset();
  if (channel.any(kSnapshot, !shared_->channel)) shared_->channel = mesh_.state()->open_channel();

  std::string trouble;
  channel.fail_together(kSnapshot, [&] { trouble = stage(state, may_differ); });
  if (trouble = agree_on_trouble(trouble, channel); !trouble.empty())
    return report_loss(step, trouble);

  last_.step = step;
  last_.id = checksum(WireWriter().put(last_.attempt).put(++last_.sequence).take());
  const auto downloaded = std::make_shared<std::promise<void>>();
  copies_ = shared_->staging.lend(shared_, downloaded->get_future());
  deadline_ = std::chrono::steady_clock::now() + hosts().patience();
  job_ = run_in_background([shared = shared_, downloaded, label = last_, keep = confirmed_] {
    shared->trouble.clear();
    try {
      shared->channel->fail_together(kSnapshot, [&] {
        shared->staging.finish_copies();
        downloaded->set_value();
      });
      shared->publisher.publish(shared->snapshot, shared->is_reserved, label, keep,
                                *shared->channel);
    } catch (const PeerError& error) {
      shared->trouble = error.what();
      shared->channel.reset();  // The next snapshot opens another.
    } catch (const std::exception& error) {
      shared->trouble = error.what();
    }
    return SaveJob::Failure();
  });
}

store::local::Recovered Snapshotter::recover() {
  settle();
  return store::local::recover(hosts(), root_, io::default_file_system(), *mesh_.state()->channel);
}

void Snapshotter::resumed(std::optional<int64_t> step, const store::local::Recovered& snapshot) {
  last_step_ = step;
  last_.attempt = last_.id = 0;
  confirmed_ = snapshot.label ? snapshot.label->id : 0;
  lineage_.saved_step = snapshot.saved_step;
  has_unused_slots_ = true;
  if (!snapshot.label) return;
  if (const std::string trouble = snapshot.add_second_copies(); !trouble.empty())
    tell_("resume: parts of the snapshot have only one copy: " + trouble);
}

void Snapshotter::clear() {
  Channel& channel = *mesh_.state()->channel;
  Saver::of(mesh_).settle("clear_snapshots");
  if (job_) job_->outcome(/*interruptible=*/true);
  settle();
  copies_.reset();
  last_.attempt = last_.id = confirmed_ = 0;
  channel.fail_together("clear_snapshots", [&] {
    if (channel.rank() == 0) store::local::remove_lineage(io::default_file_system(), root_);
    shared_->publisher.unmap();
    hosts().remove_all();
  });
}

}  // namespace shardkit::checkpoint
