#include "shardkit/comm/rendezvous.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shardkit/base/channel.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/comm/descriptors.h"

namespace shardkit::comm {
namespace {

/// TCPStore would listen on every interface, which a job on one host has no need of.
int listen_on_loopback(uint16_t port) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd, SOMAXCONN) != 0) {
    const int reason = errno;
    close(fd);
    errno = reason;
    fail_errno(concat("mesh: rank 0 cannot listen on port ", port, ", which MASTER_PORT sets"));
  }
  return fd;
}

c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch,
                                           std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options{.port = launch.master_port,
                                .isServer = launch.rank == 0 && !launch.launcher_hosts_store,
                                .waitWorkers = false,
                                .timeout = timeout};
  if (options.isServer) reserve_descriptors(launch.size);
  if (options.isServer && launch.master_host == "127.0.0.1") {
    options.masterListenFd = listen_on_loopback(launch.master_port);
  }
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.master_host, options);
  } catch (const c10::Error& error) {
    throw PeerError(concat("mesh: rank ", launch.rank, " cannot reach the store of rank 0 at ",
                           launch.master_host, ':', launch.master_port, ": ",
                           error.what_without_backtrace()));
  }
}

}  // namespace

Peers meet(const Launch& launch, std::chrono::milliseconds timeout) {
  if (launch.size == 1) return {.timeout = timeout};
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  // Never destroyed: a forked child that exits would wait for the server's thread.
  static const auto* const store = new auto(open_store(launch, timeout));
  (*store)->setTimeout(timeout);

  Peers peers{.store = *store,
              .rank = launch.rank,
              .job_ranks = std::vector<int>(launch.size),
              .timeout = timeout,
              .master_host = launch.master_host,
              .rank_0_hosts_store = !launch.launcher_hosts_store};
  std::iota(peers.job_ranks.begin(), peers.job_ranks.end(), 0);
  return peers.under("shardkit");
}

Peers Peers::under(const std::string& name) const {
  Peers peers = *this;
  if (store) peers.store = c10::make_intrusive<c10d::PrefixStore>(name, store);
  return peers;
}

Peers Peers::evenly_spaced(const std::string& name, int first, int count, int stride) const {
  Peers peers = under(concat(name, '/', first));
  peers.rank = (rank - first) / stride;
  peers.job_ranks.clear();
  for (int i = 0; i < count; ++i) peers.job_ranks.push_back(job_ranks.at(first + i * stride));
  return peers;
}

std::string Peers::name(std::vector<int> members) const {
  for (int& member : members) member = job_ranks.at(member);
  return name_ranks(members);
}

void Peers::wait_for_all(const std::string& key, const std::function<bool()>& give_up) const {
  // A counter keeps the load on the store linear; the keys are read only to name the absent.
  store->set(concat(key, '/', rank), "");
  auto deadline = std::chrono::steady_clock::now() + timeout;
  std::chrono::microseconds pause(200);
  for (int64_t arrived = store->add(key, 1); arrived < size(); arrived = store->add(key, 0)) {
    check_interrupt();
    if (give_up && give_up()) return;
    if (std::chrono::steady_clock::now() > deadline) {
      std::vector<int> absent;
      for (int member = 0; member < size(); ++member) {
        if (!store->check({concat(key, '/', member)})) absent.push_back(member);
      }
      if (absent.empty()) return;
      linger();
      throw PeerError(concat("mesh: ", name(absent), " of ", size(), " did not arrive within ",
                             std::chrono::duration<double>(timeout).count(), " s"));
    }
    // The first rank to give up ends the wait of the others, while the store is still there.
    if (pause == kPollInterval && store->check({"leaving"})) deadline = {};
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(2 * pause, kPollInterval);
  }
}

void Peers::linger() const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  int64_t leaving = store->add("leaving", 1);
  if (job_ranks[rank] != 0 || !rank_0_hosts_store) return;
  for (; leaving < size() && std::chrono::steady_clock::now() < deadline;
       leaving = store->add("leaving", 0)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  // The last rank's reply may still be on its way.
  std::this_thread::sleep_for(kPollInterval);
}

}  // namespace shardkit::comm
