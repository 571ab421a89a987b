// The only file that sees ProcessGroupGloo. torch exports the class but ships no Gloo headers, so
// the few names that its header needs are declared here. None of them is ever instantiated.
#include "shardkit/comm/gloo_backend.h"

#include <chrono>
#include <sstream>
#include <string>
#include <vector>

#include "shardkit/comm/descriptors.h"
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

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Peers& peers, GlooSockets sockets) {
  using c10d::ProcessGroupGloo;
  const bool lazy = sockets == GlooSockets::kOnFirstUse;
  auto options = ProcessGroupGloo::Options::create(peers.timeout);
  options->threads = 1;
  std::istringstream interfaces(environment_variable("GLOO_SOCKET_IFNAME"));
  for (std::string name; std::getline(interfaces, name, ',');) {
    options->devices.push_back(ProcessGroupGloo::createDeviceForInterface(name, lazy));
    if (lazy) break;  // Each interface would have a first message of its own.
  }
  if (options->devices.empty()) {
    options->devices.push_back(ProcessGroupGloo::createDeviceForHostname(peers.own_address, lazy));
  }
  if (!lazy) reserve_descriptors(peers.size() * static_cast<int>(options->devices.size()));
  return c10::make_intrusive<ProcessGroupGloo>(peers.store, peers.rank, peers.size(), options);
}

}  // namespace shardkit::comm
