#include "shardkit/comm/roll_call.h"

#include <thread>

#include "shardkit/base/fail.h"
#include "shardkit/base/interrupt.h"

namespace shardkit::comm {
namespace {

constexpr std::chrono::seconds kAskEvery{1};
/// Enough for a blocked rank to learn of the roll call and answer.
constexpr std::chrono::seconds kTimeToAnswer{3};

/// Unlike std::async's, this future can be dropped while the work is stuck.
template <typename Work>
auto detached(Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

std::string call_the_roll(const Peers& peers) {
  c10d::Store& store = *peers.store;
  store.set(concat("present/", peers.rank), "");
  const auto deadline = std::chrono::steady_clock::now() + kTimeToAnswer;
  int64_t present = store.add("present", 1);
  while (present < peers.size() && std::chrono::steady_clock::now() < deadline &&
         !store.check({"verdict"})) {
    std::this_thread::sleep_for(kPollInterval);
    present = store.add("present", 0);
  }
  if (!store.check({"verdict"})) {
    std::vector<int> absent;
    for (int member = 0; member < peers.size(); ++member) {
      if (!store.check({concat("present/", member)})) absent.push_back(member);
    }
    store.compareSet("verdict", std::string(),
                     absent.empty() ? "all ranks are alive, but an exchange between them failed"
                                    : peers.name(absent) + " died, froze or cannot be reached");
  }
  std::string verdict = store.get_to_str("verdict");
  peers.linger();
  return verdict;
}

}  // namespace

bool RollCall::has_begun() {
  if (question_.valid()) {
    if (question_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    if (question_.get()) return true;
  }
  const auto now = std::chrono::steady_clock::now();
  if (now < asked_ + kAskEvery) return false;
  asked_ = now;
  question_ = detached([store = peers_.store] {
    try {
      return store->check({"present"});
    } catch (const std::exception&) {
      return false;  // Its host may simply have finished.
    }
  });
  return false;
}

std::string RollCall::hold(const std::string& symptom) const {
  std::string verdict = peers_.rank_0_hosts_store
                            ? "rank 0, which hosts the store, died, froze or cannot be reached"
                            : "the host of the job's store cannot be reached";
  auto answer = detached([peers = peers_] {
    try {
      return call_the_roll(peers);
    } catch (const std::exception&) {
      return std::string();
    }
  });
  if (answer.wait_for(2 * kTimeToAnswer) == std::future_status::ready) {
    if (std::string found = answer.get(); !found.empty()) verdict = std::move(found);
  }
  return symptom.empty() ? verdict : concat(verdict, " (", symptom, ')');
}

}  // namespace shardkit::comm
