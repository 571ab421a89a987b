#include "shardkit/comm/meeting.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "shardkit/base/channel.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/base/wire.h"

namespace shardkit::comm {

Meeting::Meeting(Peers lobby)
    : lobby_(std::move(lobby)),
      number_(lobby_.store->add("numbers", 1)),
      peers_(lobby_.rank == 0 ? lobby_.under(concat(number_)) : wait_for_admission(number_)) {}

void Meeting::admit() {
  if (lobby_.rank != 0) return;
  const int64_t drawn = lobby_.store->add("numbers", 0);
  if (std::exchange(admitted_, drawn) == drawn) return;
  lobby_.store->set("notice", WireWriter().put(number_).put(drawn).take());
}

Peers Meeting::wait_for_admission(int64_t number) const {
  const auto deadline = std::chrono::steady_clock::now() + lobby_.timeout;
  std::chrono::microseconds pause(200);
  while (true) {
    if (lobby_.store->check({"notice"})) {
      const std::string notice = lobby_.store->get_to_str("notice");
      WireReader in(notice);
      Peers peers = lobby_.under(concat(in.get<int64_t>()));
      // Rank 0 may still be in a meeting that this rank, or the process before it, has left.
      if (in.get<int64_t>() >= number && peers.store->add(concat("arrived/", peers.rank), 1) == 1) {
        return peers;
      }
    }
    check_interrupt();
    if (std::chrono::steady_clock::now() > deadline) {
      throw PeerError(concat("mesh: ", lobby_.name({0}), " of ", lobby_.size(),
                             " did not arrive within ",
                             std::chrono::duration<double>(lobby_.timeout).count(), " s"));
    }
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(2 * pause, kPollInterval);
  }
}

}  // namespace shardkit::comm
