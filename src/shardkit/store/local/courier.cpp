#include "shardkit/store/local/courier.h"

#include <poll.h>

#include <algorithm>

#include "shardkit/base/fail.h"
#include "shardkit/store/folder.h"

namespace shardkit::store::local {
namespace {

/// It is answered by a reason, which is empty if the bytes may follow. A copy is answered again
/// once it is sealed.
struct Request {
  uint64_t token = 0;
  int64_t is_copy = 0;  ///< Else it asks for `range`.
  SlotName slot;
  io::ByteRange range;
  uint64_t keep = 0;
  Label label;
  int64_t manifest_size = 0;
};

template <typename T>
T receive_one(const io::Socket& link) {
  T value{};
  link.receive(std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

/// Whether `work` succeeded, which the other end is told.
bool answer(const io::Socket& link, const std::function<void()>& work) {
  std::string reason;
  try {
    work();
  } catch (const Error& error) {
    reason = error.what();
  }
  const auto size = static_cast<uint16_t>(std::min<size_t>(reason.size(), UINT16_MAX));
  link.send(std::as_bytes(std::span(&size, 1)));
  link.send(io::as_bytes(reason).first(size));
  return reason.empty();
}

void await_answer(const io::Socket& link) {
  std::string reason(receive_one<uint16_t>(link), '\0');
  link.receive(std::as_writable_bytes(std::span(reason)));
  if (!reason.empty()) fail_inconclusive(reason);
}

io::Socket ask(const Contact& server, std::chrono::milliseconds patience, Request request) {
  io::Socket link = io::Socket::connect(server.endpoint, patience);
  request.token = server.token;
  link.send(std::as_bytes(std::span(&request, 1)));
  await_answer(link);
  return link;
}

void send_range(const io::Socket& link, const SlotReader& slot, io::ByteRange range) {
  constexpr int64_t kStrideBytes = int64_t{4} << 20;
  for (int64_t at = range.offset; at < range.end(); at += kStrideBytes)
    slot.inspect(at, std::min(kStrideBytes, range.end() - at),
                 [&](io::Bytes bytes) { link.send(bytes); });
}

void serve_range(const io::Socket& link, const std::string& path, io::ByteRange range) {
  const std::unique_ptr<SlotReader> slot = SlotReader::open(path);
  const auto check = [&] {
    if (!slot) fail(quote(path), " is gone");
  };
  if (answer(link, check)) send_range(link, *slot, range);
}

}  // namespace

SlotServer::SlotServer(std::string folder, const std::string& address,
                       std::chrono::milliseconds patience)
    : folder_(std::move(folder)),
      patience_(patience),
      listener_(io::Socket::listen(address)),
      contact_{{address, listener_.port()}, random_save_id()},
      acceptor_([this](const std::stop_token& stop) { accept_requests(stop); }) {}

SlotServer::~SlotServer() {
  acceptor_.request_stop();
  listener_.shut_down();
}

void SlotServer::unmap() {
  const std::scoped_lock lock(mutex_);
  for (auto& [index, pair] : pairs_) {
    const std::scoped_lock arriving(pair.mutex);
    pair.writer = {};
  }
}

void SlotServer::accept_requests(const std::stop_token& stop) {
  struct Client {
    io::Socket link;
    std::future<void> served;
  };
  std::list<Client> clients;
  while (!stop.stop_requested()) {
    pollfd arrival{.fd = listener_.descriptor(), .events = POLLIN};
    poll(&arrival, 1, -1);
    std::erase_if(clients, [](const Client& client) {
      return !client.served.valid() ||
             client.served.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    try {
      std::optional<io::Socket> link = listener_.accept(patience_);
      if (!link) fail("the client has left, or there is no descriptor for it");
      Client& client = clients.emplace_back(std::move(*link));
      // A failure stays in the future. The client learns of it when the connection ends.
      client.served = std::async(std::launch::async, [this, &client] {
        const std::shared_ptr<const io::Socket> ending(&client.link,
                                                       std::mem_fn(&io::Socket::shut_down));
        serve(client.link);
      });
    } catch (const std::exception&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  for (const Client& client : clients) client.link.shut_down();
}

void SlotServer::serve(const io::Socket& link) {
  const auto request = receive_one<Request>(link);
  if (request.token != contact_.token) return;
  if (request.is_copy == 0) return serve_range(link, request.slot.path(folder_), request.range);

  Pair& pair = [&]() -> Pair& {
    const std::scoped_lock lock(mutex_);
    return pairs_[request.slot.index];
  }();
  std::unique_lock lock(pair.mutex, std::try_to_lock);
  io::MutableBytes memory;
  const auto begin = [&] {
    // One that its sender has given up must not replace a later one.
    if (!lock.owns_lock() || request.label.sequence <= pair.sequence)
      fail("an earlier copy is still arriving");
    pair.sequence = request.label.sequence;
    memory = pair.writer.begin(folder_, request.slot, request.keep, request.range.size);
  };
  if (!answer(link, begin)) return;
  link.receive(memory);
  std::string manifest(request.manifest_size, '\0');
  link.receive(std::as_writable_bytes(std::span(manifest)));
  answer(link, [&] {
    pair.writer.seal(request.label, std::array<io::Bytes, 1>{memory}, manifest);
    lock.unlock();  // The next copy may follow the answer at once.
  });
}

void send_copy(const Contact& to, std::chrono::milliseconds patience, int64_t index, uint64_t keep,
               const Label& label, std::span<const io::Bytes> data_file,
               std::string_view manifest) {
  Request request{.is_copy = 1,
                  .slot = {1, index},
                  .keep = keep,
                  .label = label,
                  .manifest_size = std::ssize(manifest)};
  for (const io::Bytes& part : data_file) request.range.size += std::ssize(part);
  const io::Socket link = ask(to, patience, request);
  link.send(data_file);
  link.send(io::as_bytes(manifest));
  await_answer(link);
}

void send_copy(const Contact& to, std::chrono::milliseconds patience, int64_t index,
               const SlotReader& slot) {
  const std::string manifest = slot.read_manifest();
  const io::Socket link = ask(to, patience,
                              {.is_copy = 1,
                               .slot = {1, index},
                               .range = {0, slot.size()},
                               .label = slot.label(),
                               .manifest_size = std::ssize(manifest)});
  send_range(link, slot, {0, slot.size()});
  link.send(io::as_bytes(manifest));
  await_answer(link);
}

void fetch_range(const Contact& from, std::chrono::milliseconds patience, SlotName slot,
                 int64_t offset, io::MutableBytes target) {
  ask(from, patience, {.slot = slot, .range = {offset, std::ssize(target)}}).receive(target);
}

}  // namespace shardkit::store::local
