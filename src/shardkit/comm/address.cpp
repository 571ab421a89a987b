#include "shardkit/comm/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <sstream>
#include <vector>

#include "shardkit/base/fail.h"
#include "shardkit/comm/environment.h"
#include "shardkit/comm/shm_channel.h"

namespace shardkit::comm {
namespace {

std::string numeric_address(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

bool leads_outside(const std::string& address) {
  return !address.empty() && !address.starts_with("127.") && address != "::1" &&
         !address.starts_with("fe80:");
}

/// This host's address on the route to `host`; empty if there is none. No packet is sent.
std::string address_towards(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), "9", &hints, &found) != 0) return {};
  std::string address;
  for (const addrinfo* each = found; each != nullptr && address.empty(); each = each->ai_next) {
    sockaddr_storage local{};
    socklen_t size = sizeof local;
    auto* local_address = reinterpret_cast<sockaddr*>(&local);
    const int fd = socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (::connect(fd, each->ai_addr, each->ai_addrlen) == 0 &&
        getsockname(fd, local_address, &size) == 0) {
      address = numeric_address(local_address);
    }
    close(fd);
  }
  freeaddrinfo(found);
  return address;
}

/// Where the store has no host, as with a file, this host's own name is the best guess.
std::string address_towards_store(const Peers& peers) {
  if (!peers.master_host.empty()) return address_towards(peers.master_host);
  // Looking up a name that no server knows can take seconds, and this would go unused.
  if (!environment_variable("GLOO_SOCKET_IFNAME").empty()) return {};
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return address_towards(name.data());
}

/// NCCL's syntax: a list of prefixes; of whole names after "="; and negated after "^".
bool matches_interface_list(std::string_view list, std::string_view name) {
  const bool negated = list.starts_with('^');
  if (negated) list.remove_prefix(1);
  const bool exact = list.starts_with('=');
  if (exact) list.remove_prefix(1);
  std::istringstream words{std::string(list)};
  for (std::string word; std::getline(words, word, ',');) {
    if (!word.empty() && (exact ? name == word : name.starts_with(word))) return !negated;
  }
  return negated;
}

/// The addresses, IPv4 first, of the interfaces in a list that are up and lead outside.
std::vector<std::string> addresses_of_interfaces(std::string_view list) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) fail_errno("mesh: cannot list the network interfaces");
  std::vector<std::string> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      if ((each->ifa_flags & IFF_UP) == 0 || !matches_interface_list(list, each->ifa_name))
        continue;
      std::string address = numeric_address(each->ifa_addr);
      if (leads_outside(address)) addresses.push_back(std::move(address));
    }
  }
  freeifaddrs(all);
  return addresses;
}

}  // namespace

std::string listening_address(const Peers& peers) {
  const std::string names = environment_variable("GLOO_SOCKET_IFNAME");
  const std::string name = names.substr(0, names.find(','));
  if (name.empty()) return peers.own_address;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) fail_errno("mesh: cannot list the network interfaces");
  std::string address;
  for (const ifaddrs* each = all; each != nullptr && address.empty(); each = each->ifa_next) {
    const int family = each->ifa_addr == nullptr ? AF_UNSPEC : each->ifa_addr->sa_family;
    if (each->ifa_name == name && (family == AF_INET || family == AF_INET6))
      address = numeric_address(each->ifa_addr);
  }
  freeifaddrs(all);
  if (address.empty()) fail("mesh: the interface ", quote(name), " has no address");
  return address;
}

void announce_address(const Peers& peers) {
  const std::string host = host_identity();
  if (peers.store->compareSet("host", std::string(), host) != host) {
    peers.store->set("several hosts", "");
  }
  if (const std::string address = address_towards_store(peers); leads_outside(address)) {
    peers.store->compareSet("outside", std::string(), address);
  }
}

std::string choose_address(const Peers& peers) {
  std::string address = address_towards_store(peers);
  if (!peers.store->check({"several hosts"})) return address.empty() ? "127.0.0.1" : address;
  // On the store's own host, its name often stands for a loopback address.
  if (!leads_outside(address) && peers.store->check({"outside"})) {
    address = address_towards(peers.store->get_to_str("outside"));
  }
  std::string wanted = environment_variable("NCCL_SOCKET_IFNAME");
  // Ranks that all reach a store over loopback share a network, but a file shows no such thing.
  if (wanted.empty() && !leads_outside(address) && peers.master_host.empty()) {
    wanted = "^docker,virbr";
  }
  const std::vector<std::string> allowed = addresses_of_interfaces(wanted);
  if (!allowed.empty() && std::ranges::find(allowed, address) == allowed.end()) return allowed[0];
  return address.empty() ? "127.0.0.1" : address;
}

}  // namespace shardkit::comm
