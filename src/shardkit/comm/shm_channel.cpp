#include "shardkit/comm/shm_channel.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstring>
#include <fstream>
#include <thread>

#include "shardkit/base/interrupt.h"

namespace shardkit::comm {
namespace {

using Clock = std::chrono::steady_clock;

/// Longer messages take several rounds.
constexpr size_t kSlotBytes = size_t{64} << 10;
/// About what falling asleep and being woken would cost.
constexpr std::chrono::microseconds kSpinTime{100};

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/// Each rank locks its own byte of the segment. The kernel unlocks it when the rank dies or closes
/// the channel, and a forked child does not inherit it.
struct flock life_lock(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

std::string host_identity() {
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  for (const char* space : {"/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status{};
    stat(space, &status);
    identity += concat(':', status.st_ino);
  }
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return identity + name.data();
}

struct alignas(64) ShmChannel::Shared {
  enum Verdict : uint32_t { kNone, kBeingWritten, kWritten };

  std::atomic<uint32_t> events;  ///< The futex.
  std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> verdict;
  std::array<char, 500> reason;
};

struct alignas(64) ShmChannel::Outbox {
  struct Slot {
    uint64_t message_bytes;
    std::array<char, kSlotBytes> text;
  };

  std::atomic<uint64_t> round;
  std::atomic<Clock::rep> last_seen_waiting;
  /// A rank can be one round ahead of a reader, but not two.
  std::array<Slot, 2> slots;
};

size_t ShmChannel::segment_bytes(int ranks) {
  return sizeof(Shared) + ranks * sizeof(Outbox);
}

std::shared_ptr<ShmChannel> ShmChannel::join(const Peers& peers, std::string& obstacle) {
  const size_t bytes = segment_bytes(peers.size());
  if (peers.size() == 1) {
    return std::make_shared<ShmChannel>(peers, std::make_unique<Segment>(bytes));
  }
  std::shared_ptr<ShmChannel> channel;
  std::string address;
  try {
    if (peers.rank == 0) {
      channel = std::make_shared<ShmChannel>(peers, std::make_unique<Segment>(bytes));
      address = channel->segment_->address();
    } else {
      const std::string offer = peers.store->get_to_str("offer");
      const size_t cut = offer.find(' ');
      if (offer.substr(cut + 1) != host_identity()) fail("is not on the host of the first rank");
      channel = std::make_shared<ShmChannel>(
          peers, std::make_unique<Segment>(offer.substr(0, cut), bytes));
    }
  } catch (const Error& error) {
    peers.store->compareSet("obstacle", std::string(),
                            concat(peers.name({peers.rank}), ' ', error.what()));
  }
  if (peers.rank == 0) peers.store->set("offer", address + ' ' + host_identity());
  peers.wait_for_all("tried");
  if (peers.store->check({"obstacle"})) {
    obstacle = peers.store->get_to_str("obstacle");
    return nullptr;
  }
  // Rank 0 may host the store, and must not leave while another rank is still reading it.
  channel->barrier("mesh");
  return channel;
}

ShmChannel::ShmChannel(Peers peers, std::unique_ptr<Segment> segment)
    : Channel(peers.rank, peers.size()),
      peers_(std::move(peers)),
      segment_(std::move(segment)),
      memory_(segment_->map()),
      crowded_(size() > usable_cores()) {
  peers_.store.reset();
  struct flock lock = life_lock(rank());
  if (fcntl(segment_->descriptor(), F_SETLK, &lock) != 0) fail_errno("cannot lock shared memory");
}

std::shared_ptr<ShmChannel> ShmChannel::sibling() {
  auto segment = Segment::share(*this, "opening a channel", segment_bytes(size()));
  std::shared_ptr<ShmChannel> channel;
  fail_together("opening a channel",
                [&] { channel = std::make_shared<ShmChannel>(peers_, std::move(segment)); });
  return channel;
}

ShmChannel::Shared& ShmChannel::shared() const {
  return *reinterpret_cast<Shared*>(memory_.get());
}

ShmChannel::Outbox& ShmChannel::outbox(int rank) const {
  return reinterpret_cast<Outbox*>(memory_.get() + sizeof(Shared))[rank];
}

std::string ShmChannel::fold(std::string mine, const Merge& merge) {
  if (!broken_.empty()) throw PeerError(broken_);
  std::vector<std::string> messages(size());
  for (size_t sent = 0, longest = 1; sent < longest; sent += kSlotBytes) {
    ++round_;
    Outbox::Slot& slot = outbox(rank()).slots[round_ % 2];
    slot.message_bytes = mine.size();
    if (sent < mine.size()) mine.copy(slot.text.data(), kSlotBytes, sent);
    outbox(rank()).round = round_;
    notify();

    const auto behind = [&](int other) { return outbox(other).round < round_; };
    for (int other = 0; other < size(); ++other) {
      if (behind(other)) wait([&] { return !behind(other); }, behind);
      const Outbox::Slot& theirs = outbox(other).slots[round_ % 2];
      longest = std::max<size_t>(longest, theirs.message_bytes);
      if (sent >= theirs.message_bytes) continue;
      messages[other].append(theirs.text.data(),
                             std::min<size_t>(kSlotBytes, theirs.message_bytes - sent));
    }
  }
  // In the same tree as between hosts, so that sums of floats come out the same.
  for (size_t span = 1; span < messages.size(); span *= 2) {
    for (size_t i = 0; i + span < messages.size(); i += 2 * span) {
      messages[i] = merge(messages[i], messages[i + span]);
    }
  }
  return std::move(messages[0]);
}

void ShmChannel::notify() {
  ++shared().events;
  if (shared().sleepers > 0) syscall(SYS_futex, &shared().events, FUTEX_WAKE, INT_MAX, nullptr);
}

void ShmChannel::wait(const std::function<bool()>& ready, const std::function<bool(int)>& awaited) {
  if (!broken_.empty()) throw PeerError(broken_);
  const Clock::time_point start = Clock::now();
  while (!crowded_ && Clock::now() < start + kSpinTime) {
    if (ready()) return;
  }
  const timespec nap{0, std::chrono::nanoseconds(kPollInterval).count()};
  for (Clock::time_point next_check = start + kPollInterval;;) {
    const uint32_t events = shared().events;
    if (ready()) return;
    ++shared().sleepers;
    syscall(SYS_futex, &shared().events, FUTEX_WAIT, events, &nap);
    --shared().sleepers;

    const Clock::time_point now = Clock::now();
    if (now < next_check) continue;
    next_check = now + kPollInterval;
    outbox(rank()).last_seen_waiting = now.time_since_epoch().count();
    try {
      check_interrupt();
    } catch (...) {
      break_off(peers_.name({rank()}) + " was interrupted");
      throw;
    }
    const std::string reason = trouble(awaited, now > start + peers_.timeout);
    // A rank may have done its part just before it left.
    if (!reason.empty() && !ready()) {
      throw PeerError(break_off(roll_call_ ? roll_call_->hold("") : reason));
    }
    // Short waits are usual, and must not load the store.
    if (roll_call_ && now > start + 10 * kPollInterval && roll_call_->has_begun()) {
      throw PeerError(break_off(roll_call_->hold("")));
    }
  }
}

bool ShmChannel::is_alive(int rank) const {
  struct flock lock = life_lock(rank);
  return fcntl(segment_->descriptor(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

std::string ShmChannel::trouble(const std::function<bool(int)>& awaited, bool timed_out) const {
  if (shared().verdict == Shared::kWritten) return shared().reason.data();
  std::vector<int> late;
  std::vector<int> gone;
  std::vector<int> silent;
  const auto recently =
      Clock::now() - std::min<Clock::duration>(peers_.timeout / 2, 20 * kPollInterval);
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    // In this order: a rank that is found dead and is still awaited cannot have done its part.
    if (!is_alive(other) && awaited(other)) gone.push_back(other);
    if (awaited(other)) late.push_back(other);
    if (outbox(other).last_seen_waiting < recently.time_since_epoch().count())
      silent.push_back(other);
  }
  if (!gone.empty()) return peers_.name(gone) + " died or left the mesh";
  if (!timed_out) return {};
  // A rank that is itself waiting is not at fault.
  return concat(peers_.name(silent.empty() ? late : silent), " did not answer within ",
                std::chrono::duration<double>(peers_.timeout).count(),
                " s; SHARDKIT_TIMEOUT sets the limit");
}

std::string ShmChannel::break_off(const std::string& reason) {
  uint32_t expected = Shared::kNone;
  if (shared().verdict.compare_exchange_strong(expected, Shared::kBeingWritten)) {
    reason.copy(shared().reason.data(), shared().reason.size() - 1);
    shared().verdict = Shared::kWritten;
    notify();
  }
  broken_ = shared().verdict == Shared::kWritten ? shared().reason.data() : reason;
  return broken_;
}

}  // namespace shardkit::comm
