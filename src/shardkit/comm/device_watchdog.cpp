#include "shardkit/comm/device_watchdog.h"

#include <deque>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/comm/roll_call.h"

namespace shardkit::comm {

struct DeviceWatchdog::State {
  using Clock = std::chrono::steady_clock;

  explicit State(const Peers& everybody) : roll_call(everybody), timeout(everybody.timeout) {}

  /// How long the oldest mark that is not done has been so.
  Clock::duration stuck_for() {
    std::unique_lock lock(mutex);
    while (!marks.empty()) {
      const auto [mark, since] = marks.front();
      lock.unlock();
      if (!mark.is_done()) return Clock::now() - since;
      lock.lock();
      marks.pop_front();
    }
    return {};
  }

  /// Returns whether to go on.
  bool look() {
    const Clock::duration stuck = stuck_for();
    // Short waits are usual, and must not load the store.
    if (stuck < timeout && (stuck < 10 * kPollInterval || !roll_call.has_begun())) return true;
    std::string found = roll_call.hold("a collective has not finished on the device");
    std::cerr << concat("shardkit: ", found, "\n");
    const std::scoped_lock lock(mutex);
    verdict = std::move(found);
    return false;
  }

  RollCall roll_call;
  std::chrono::milliseconds timeout;
  std::mutex mutex;  ///< Guards the two below.
  std::deque<std::pair<tensor::Mark, Clock::time_point>> marks;
  std::string verdict;
};

DeviceWatchdog::DeviceWatchdog(const Peers& everybody)
    : state_(std::make_shared<State>(everybody)) {
  std::thread([weak = std::weak_ptr(state_)] {
    try {
      while (true) {
        std::this_thread::sleep_for(4 * kPollInterval);
        if (const auto state = weak.lock(); !state || !state->look()) return;
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The device has failed, which the program will hear, or the process is ending.
    }
  }).detach();
}

void DeviceWatchdog::expect(tensor::Mark mark) {
  const std::scoped_lock lock(state_->mutex);
  state_->marks.emplace_back(std::move(mark), State::Clock::now());
}

std::string DeviceWatchdog::verdict() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->verdict;
}

}  // namespace shardkit::comm
