#include "shardkit/comm/sockets.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>
#include <list>
#include <random>
#include <span>
#include <utility>

#include "shardkit/base/channel.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/base/wire.h"
#include "shardkit/comm/address.h"
#include "shardkit/comm/descriptors.h"
#include "shardkit/comm/environment.h"

namespace shardkit::comm {
namespace {

/// The listener's token, which only the store tells, and the caller's rank.
using Greeting = std::array<uint64_t, 2>;

}  // namespace

/// What is left to send to one rank, or to receive from it.
class Sockets::Remainder {
 public:
  explicit Remainder(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.numel() > 0)
        spans_.push_back({const_cast<void*>(tensor.const_data_ptr()), tensor.nbytes()});
    }
  }

  [[nodiscard]] bool empty() const { return next_ == spans_.size(); }

  /// Whether any byte moved. A call takes little enough that the other links get their turn.
  bool move(int socket, bool sending) {
    if (empty()) return false;
    size_t room = size_t{1} << 20;
    std::array<iovec, 64> some{};
    msghdr message{.msg_iov = some.data()};
    for (size_t i = next_; i < spans_.size() && room > 0 && i - next_ < some.size(); ++i) {
      some[message.msg_iovlen++] = {spans_[i].iov_base, std::min(spans_[i].iov_len, room)};
      room -= std::min(spans_[i].iov_len, room);
    }
    const ssize_t moved = sending ? sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                  : recvmsg(socket, &message, MSG_DONTWAIT);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (moved < 0) fail_errno("a connection failed");
    if (moved == 0) fail("a connection was closed");
    for (auto left = static_cast<size_t>(moved); left > 0;) {
      iovec& span = spans_[next_];
      const size_t taken = std::min(left, span.iov_len);
      span = {static_cast<std::byte*>(span.iov_base) + taken, span.iov_len - taken};
      left -= taken;
      if (span.iov_len == 0) ++next_;
    }
    return true;
  }

 private:
  std::vector<iovec> spans_;
  size_t next_ = 0;
};

class Sockets::Exchange final : public c10d::Work {
 public:
  Exchange(std::shared_ptr<Sockets> sockets, Parcels outgoing, Parcels incoming)
      : sockets_(std::move(sockets)),
        outgoing_(std::move(outgoing)),
        incoming_(std::move(incoming)),
        unsent_(outgoing_.begin(), outgoing_.end()),
        unreceived_(incoming_.begin(), incoming_.end()) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (std::exchange(sockets_->broken_, true)) fail("an earlier exchange failed");
    std::vector<pollfd> links(unsent_.size());
    for (pollfd& link : links) link.revents = POLLIN | POLLOUT;
    while (move_some(links)) {
      const auto timeout = static_cast<int>(std::min<int64_t>(sockets_->timeout_.count(), INT_MAX));
      if (poll(links.data(), links.size(), timeout) == 0)
        fail("nothing moved for ", timeout, " ms");
    }
    sockets_->broken_ = false;
    return true;
  }

 private:
  /// Serves the links that are ready, and sets what to wait for. False once all is done.
  bool move_some(std::span<pollfd> links) {
    bool any_left = false;
    for (size_t peer = 0; peer < links.size(); ++peer) {
      const std::optional<io::Socket>& link = sockets_->links_[peer];
      if (!link) {
        links[peer] = {.fd = -1};
        continue;
      }
      const int socket = link->descriptor();
      if ((links[peer].revents & ~POLLIN) != 0) unsent_[peer].move(socket, /*sending=*/true);
      if ((links[peer].revents & ~POLLOUT) != 0) unreceived_[peer].move(socket, /*sending=*/false);
      const int events =
          (unsent_[peer].empty() ? 0 : POLLOUT) | (unreceived_[peer].empty() ? 0 : POLLIN);
      links[peer] = {.fd = events == 0 ? -1 : socket, .events = static_cast<int16_t>(events)};
      any_left = any_left || events != 0;
    }
    return any_left;
  }

  std::shared_ptr<Sockets> sockets_;
  Parcels outgoing_;
  Parcels incoming_;
  std::vector<Remainder> unsent_;
  std::vector<Remainder> unreceived_;
};

bool Sockets::may_replace_gloo() {
  const std::string transport = environment_variable("GLOO_DEVICE_TRANSPORT");
  return (transport.empty() || transport == "TCP") &&
         environment_variable("GLOO_SOCKET_IFNAME").find(',') == std::string::npos;
}

Sockets::Sockets(const Peers& members) : links_(members.size()), timeout_(members.timeout) {
  reserve_descriptors(members.size());
  const std::string own = listening_address(members);
  const io::Socket listener = io::Socket::listen(own);
  std::random_device random;
  const uint64_t token = (uint64_t{random()} << 32) | random();
  members.store->set(concat("socket/", members.rank),
                     WireWriter().put_bytes(own).put_bytes(listener.port()).put(token).take());
  members.wait_for_all("sockets");

  // The kernel completes a connection before it is accepted, so no rank waits for another here.
  for (int peer = 0; peer < members.rank; ++peer) {
    const std::string entry = members.store->get_to_str(concat("socket/", peer));
    WireReader in(entry);
    const io::Endpoint endpoint{std::string(in.get_bytes()), std::string(in.get_bytes())};
    const Greeting greeting{in.get<uint64_t>(), static_cast<uint64_t>(members.rank)};
    blaming([&] { return "mesh: " + members.name({peer}); },
            [&] {
              links_[peer]
                  .emplace(io::Socket::connect(endpoint, timeout_))
                  .send(std::as_bytes(std::span(greeting)));
            });
  }
  accept_higher_ranks(listener, members, token);
}

/// A stranger, such as a port scanner, neither takes a rank's place nor holds the others up.
void Sockets::accept_higher_ranks(const io::Socket& listener, const Peers& members,
                                  uint64_t token) {
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  std::list<io::Socket> silent;
  const auto has_greeted = [&](io::Socket& link) {
    Greeting greeting{};
    const ssize_t size =
        recv(link.descriptor(), &greeting, sizeof greeting, MSG_DONTWAIT | MSG_PEEK);
    if (size != sizeof greeting) return size == 0;
    link.receive(std::as_writable_bytes(std::span(greeting)));
    if (greeting[0] == token && greeting[1] < links_.size()) links_[greeting[1]] = std::move(link);
    return true;
  };
  while (true) {
    while (std::optional<io::Socket> link = listener.accept(timeout_))
      silent.push_back(std::move(*link));
    for (auto link = silent.begin(); link != silent.end();)
      link = has_greeted(*link) ? silent.erase(link) : std::next(link);
    std::vector<int> absent;
    for (int peer = members.rank + 1; peer < members.size(); ++peer) {
      if (!links_[peer]) absent.push_back(peer);
    }
    if (absent.empty()) return;
    if (std::chrono::steady_clock::now() > deadline)
      throw PeerError(concat("mesh: ", members.name(absent), " did not connect in time"));
    std::vector<pollfd> awaited = {{.fd = listener.descriptor(), .events = POLLIN}};
    for (const auto& link : silent) awaited.push_back({.fd = link.descriptor(), .events = POLLIN});
    poll(awaited.data(), awaited.size(), kPollInterval.count());
    check_interrupt();
  }
}

c10::intrusive_ptr<c10d::Work> Sockets::exchange(Parcels outgoing, Parcels incoming) {
  return c10::make_intrusive<Exchange>(shared_from_this(), std::move(outgoing),
                                       std::move(incoming));
}

}  // namespace shardkit::comm
