// The only file that sees ProcessGroupGloo. torch exports the class but ships no Gloo headers, so
// the few names that its header needs are declared here. None of them is ever instantiated.
#include "shardkit/comm/gloo_backend.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <sstream>
#include <string>
#include <vector>

#include "shardkit/comm/environment.h"

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& data) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace shardkit::comm {
namespace {

/// This host's address on the route to `host`; empty if there is none. No packet is sent.
std::string address_towards(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (host.empty() || getaddrinfo(host.c_str(), "9", &hints, &found) != 0) return {};
  std::array<char, NI_MAXHOST> text{};
  sockaddr_storage local{};
  socklen_t size = sizeof local;
  auto* local_address = reinterpret_cast<sockaddr*>(&local);
  const int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (::connect(fd, found->ai_addr, found->ai_addrlen) == 0 &&
      getsockname(fd, local_address, &size) == 0) {
    getnameinfo(local_address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  }
  close(fd);
  freeaddrinfo(found);
  return text.data();
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Peers& peers) {
  using c10d::ProcessGroupGloo;
  auto options = ProcessGroupGloo::Options::create(peers.timeout);
  options->threads = 1;
  std::istringstream interfaces(environment_variable("GLOO_SOCKET_IFNAME"));
  for (std::string name; std::getline(interfaces, name, ',');) {
    options->devices.push_back(ProcessGroupGloo::createDeviceForInterface(name));
  }
  if (options->devices.empty()) {
    // Gloo's default is the address of the host's name, which on Debian is a loopback address.
    const std::string address = address_towards(peers.master_host);
    options->devices.push_back(address.empty()
                                   ? ProcessGroupGloo::createDefaultDevice()
                                   : ProcessGroupGloo::createDeviceForHostname(address));
  }
  return c10::make_intrusive<ProcessGroupGloo>(peers.store, peers.rank, peers.size(), options);
}

}  // namespace shardkit::comm
