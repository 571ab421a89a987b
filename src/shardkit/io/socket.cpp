#include "shardkit/io/socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <system_error>
#include <utility>

#include "shardkit/base/fail.h"

namespace shardkit::io {
namespace {

[[noreturn]] void fail_to(std::string_view action) {
  const int code = errno == EAGAIN || errno == EINPROGRESS ? ETIMEDOUT : errno;
  fail_inconclusive("cannot ", action, ": ", std::generic_category().message(code));
}

std::shared_ptr<addrinfo> resolve(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(endpoint.address.c_str(), endpoint.port.c_str(), &hints, &found);
  if (error != 0)
    fail_inconclusive("cannot use the address ", quote(endpoint.address), ": ",
                      gai_strerror(error));
  return {found, freeaddrinfo};
}

}  // namespace

Socket::Socket(int descriptor, std::chrono::milliseconds patience) : descriptor_(descriptor) {
  if (descriptor < 0) fail_to("open a socket");
  const int on = 1;
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  const timeval limit{patience.count() / 1000, patience.count() % 1000 * 1000};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    setsockopt(descriptor, SOL_SOCKET, option, &limit, sizeof limit);
}

Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::listen(const std::string& address) {
  const std::shared_ptr<addrinfo> here = resolve({address, "0"});
  Socket listener(socket(here->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), {});
  if (bind(listener.descriptor_, here->ai_addr, here->ai_addrlen) != 0 ||
      ::listen(listener.descriptor_, SOMAXCONN) != 0) {
    fail_to("listen at " + address);
  }
  return listener;
}

Socket Socket::connect(const Endpoint& endpoint, std::chrono::milliseconds patience) {
  const std::shared_ptr<addrinfo> there = resolve(endpoint);
  Socket link(socket(there->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), patience);
  if (TEMP_FAILURE_RETRY(::connect(link.descriptor_, there->ai_addr, there->ai_addrlen)) != 0)
    fail_to("connect to " + endpoint.address);
  return link;
}

std::string Socket::port() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size);
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(reinterpret_cast<sockaddr*>(&address), size, nullptr, 0, port.data(), port.size(),
              NI_NUMERICSERV);
  return port.data();
}

std::optional<Socket> Socket::accept(std::chrono::milliseconds patience) const {
  const int link = accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC);
  return link < 0 ? std::nullopt : std::optional(Socket(link, patience));
}

void Socket::send(std::span<const Bytes> buffers) const {
  for (const Bytes& buffer : buffers) {
    const int flags = MSG_NOSIGNAL | (&buffer == &buffers.back() ? 0 : MSG_MORE);
    for (Bytes rest = buffer; !rest.empty();) {
      const ssize_t sent = TEMP_FAILURE_RETRY(::send(descriptor_, rest.data(), rest.size(), flags));
      if (sent < 0) fail_to("send");
      rest = rest.subspan(sent);
    }
  }
}

void Socket::receive(MutableBytes buffer) const {
  while (!buffer.empty()) {
    const ssize_t received = TEMP_FAILURE_RETRY(recv(descriptor_, buffer.data(), buffer.size(), 0));
    if (received < 0) fail_to("receive");
    if (received == 0) fail_inconclusive("the connection was closed");
    buffer = buffer.subspan(received);
  }
}

void Socket::shut_down() const {
  shutdown(descriptor_, SHUT_RDWR);
}

}  // namespace shardkit::io
