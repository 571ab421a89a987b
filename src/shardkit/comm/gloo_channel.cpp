#include <ATen/ATen.h>

#include <algorithm>

#include "shardkit/base/wire.h"
#include "shardkit/comm/gloo_backend.h"
#include "shardkit/comm/transports.h"
#include "shardkit/comm/waiter.h"

namespace shardkit::comm {
namespace {

/// A receiver must know a message's size. So the first has this size, and holds the length and the
/// beginning; most need no second.
constexpr size_t kHeadBytes = 1024;

/// Not from torch's allocator, so that ranks can still agree when it has run out.
at::Tensor as_tensor(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return at::from_blob(owner->data(), {std::ssize(*owner)}, [owner](void*) {}, at::kByte);
}

/// Merges up a binomial tree and passes the result down it. A rank has sockets only to its
/// neighbours in the tree, of which there are at most log2(size).
class GlooChannel final : public Channel {
 public:
  GlooChannel(const Peers& peers, const Peers& everybody)
      : Channel(peers.rank, peers.size()),
        waiter_(make_gloo_backend(peers, GlooSockets::kOnFirstUse), everybody) {
    // Connects the tree while all are here, so that no later call blocks on a rank that is busy.
    peers.wait_for_all("listening");
    fold("", first_present);
  }

 private:
  std::string fold(std::string mine, const Merge& merge) override {
    int span = 1;
    for (; span < size() && (rank() & span) == 0; span *= 2) {
      if (rank() + span < size()) mine = merge(mine, receive(rank() + span));
    }
    std::vector<Waiter::Future> sent;
    if (rank() != 0) {
      sent.push_back(send(rank() - span, mine));
      mine = receive(rank() - span);
    }
    for (span /= 2; span > 0; span /= 2) {
      if (rank() + span < size()) sent.push_back(send(rank() + span, mine));
    }
    for (const Waiter::Future& future : sent) waiter_.wait(future);
    return mine;
  }

  Waiter::Future send(int to, std::string_view message) {
    std::string framed = WireWriter().put_bytes(message).take();
    framed.resize(std::max(framed.size(), kHeadBytes));
    const at::Tensor bytes = as_tensor(std::move(framed));
    return waiter_.start([&](c10d::Backend& backend) {
      std::vector<at::Tensor> head = {bytes.slice(0, 0, kHeadBytes)};
      std::vector<at::Tensor> rest = {bytes.slice(0, kHeadBytes)};
      Works works = {backend.send(head, to, 0)};
      if (bytes.nbytes() > kHeadBytes) works.push_back(backend.send(rest, to, 1));
      return works;
    });
  }

  std::string receive(int from) {
    std::string framed = receive_part(from, kHeadBytes, 0);
    const size_t size = sizeof(uint64_t) + WireReader(framed).get<uint64_t>();
    if (size > kHeadBytes) framed += receive_part(from, size - kHeadBytes, 1);
    return std::string(WireReader(framed).get_bytes());
  }

  std::string receive_part(int from, size_t size, int tag) {
    std::vector<at::Tensor> part = {as_tensor(std::string(size, '\0'))};
    waiter_.wait(waiter_.start(
        [&](c10d::Backend& backend) { return Works{backend.recv(part, from, tag)}; }));
    return {static_cast<const char*>(part[0].const_data_ptr()), size};
  }

  Waiter waiter_;
};

}  // namespace

std::shared_ptr<Channel> open_gloo_channel(const Peers& peers, const Peers& everybody) {
  if (peers.size() == 1) return std::make_shared<SoloChannel>();
  return std::make_shared<GlooChannel>(peers, everybody);
}

}  // namespace shardkit::comm
