#include "shardkit/comm/connect.h"

#include "shardkit/comm/address.h"
#include "shardkit/comm/environment.h"
#include "shardkit/comm/meeting.h"
#include "shardkit/comm/transports.h"

namespace shardkit::comm {
namespace {

/// Returns the ranks with keys of their own, once all are here. Throws on every rank unless all
/// want the same mesh. It uses the store, since what they want decides the kind of channel.
Peers meet_with_same_request(const Peers& lobby, const std::string& request) {
  if (lobby.size() == 1) return lobby;
  Meeting meeting(lobby);
  Peers peers = meeting.peers();
  const std::string mine = concat(peers.name({peers.rank}), " asks for ", request);
  const std::string first = peers.store->compareSet("request", std::string(), mine);
  if (!first.ends_with(" asks for " + request)) {
    peers.store->set("conflict", concat(first, " but ", mine));
  }
  // If it is WORLD_SIZE that differs, the ranks that one of them waits for do not exist.
  const std::string size = concat(peers.size());
  if (peers.store->compareSet("size", std::string(), size) != size) {
    peers.store->set("sizes differ", "");
  }
  announce_address(peers);
  peers.wait_for_all("arrived", [&] {
    meeting.admit();
    return peers.store->check({"sizes differ"});
  });
  if (peers.store->check({"conflict"})) {
    const std::string conflict = peers.store->get_to_str("conflict");
    peers.linger();
    fail("mesh: ", conflict, "; every rank must ask for the same");
  }
  peers.own_address = choose_address(peers);
  return peers;
}

std::string describe_request(const Connection& connection, TransportKind kind) {
  const char* transport = kind == TransportKind::kAuto ? "auto" : "c10d";
  return concat(connection.position.replicas, " replicas of ", connection.position.shards,
                " shards (transport ", kind == TransportKind::kSharedMemory ? "shm" : transport,
                ')');
}

}  // namespace

std::shared_ptr<MeshState> connect(Connection connection) {
  const Peers& peers = connection.peers;
  const TransportKind request =
      connection.kind == TransportKind::kAuto ? default_transport() : connection.kind;
  if (request == TransportKind::kSharedMemory && !connection.device.is_cpu()) {
    fail("mesh: the shm transport serves CPU ranks, not ", connection.device);
  }

  auto state = std::make_shared<MeshState>();
  state->position = connection.position;
  state->device = connection.device;
  state->timeout = peers.timeout;
  if (connection.simulated) {
    state->channel = std::make_shared<SoloChannel>(peers.rank, peers.size());
    state->transport = make_c10d_transport(connection, nullptr);
    return state;
  }
  connection.peers = meet_with_same_request(peers, describe_request(connection, request));
  state->address = [peers] {
    const bool encrypts = environment_variable("GLOO_DEVICE_TRANSPORT") == "TCP_TLS";
    return encrypts ? "" : listening_address(peers);
  };
  const auto next_peers = [peers, count = std::make_shared<int>(0)] {
    return peers.under(concat("channel", (*count)++));
  };

  if (request != TransportKind::kC10d && connection.device.is_cpu()) {
    std::string obstacle;
    if (auto channel = ShmChannel::join(next_peers(), obstacle)) {
      state->transport_name = "shm";
      if (connection.trains) state->transport = make_shm_transport(channel, connection);
      state->channel = channel;
      state->open_channel = [channel] { return channel->sibling(); };
      return state;
    }
    if (request == TransportKind::kSharedMemory) {
      peers.linger();
      fail("mesh: the shm transport was asked for, but ", obstacle);
    }
  }
  state->open_channel = [next_peers, peers] { return open_gloo_channel(next_peers(), peers); };
  state->channel = state->open_channel();
  if (!connection.trains) return state;
  std::unique_ptr<ShardCollectives> within_replica;
  if (request == TransportKind::kAuto && connection.device.is_cpu()) {
    within_replica = connect_host_collectives(connection, *state->channel);
    if (within_replica) state->transport_name = "shm+c10d";
  }
  state->transport = make_c10d_transport(connection, std::move(within_replica));
  // Rank 0 may host the store, and must not leave while another rank is still connecting.
  state->channel->barrier("mesh");
  return state;
}

}  // namespace shardkit::comm
