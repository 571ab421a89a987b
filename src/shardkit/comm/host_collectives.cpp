#include "shardkit/comm/host_collectives.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "shardkit/comm/shm_channel.h"
#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {
namespace {

/// What a rank hands over between two meetings. Small enough to stay in the cache.
constexpr int64_t kTrayBytes = int64_t{2} << 20;

/// A run of bytes in the rows that belong to one host's ranks, and its place on a tray.
struct Portion {
  size_t set;
  int host;
  int64_t offset;
  int64_t bytes;
  int64_t place;
};

/// Cuts one row of each host, in every set, into rounds that fit in `room` bytes.
std::vector<std::vector<Portion>> plan_rounds(const RowSets& sets, int hosts, int64_t room) {
  std::vector<std::vector<Portion>> rounds;
  int64_t used = room;
  for (size_t set = 0; set < sets.size(); ++set) {
    const int64_t row_bytes = sets[set].size(1) * sets[set].element_size();
    for (int host = 0; host < hosts; ++host) {
      for (int64_t offset = 0; offset < row_bytes;) {
        if (used == room) {
          rounds.emplace_back();
          used = 0;
        }
        const int64_t bytes = std::min(row_bytes - offset, room - used);
        rounds.back().push_back({set, host, offset, bytes, used});
        offset += bytes;
        used += tensor::align(bytes);
      }
    }
  }
  return rounds;
}

std::byte* row_data(const at::Tensor& rows, int64_t row) {
  return static_cast<std::byte*>(rows.data_ptr()) + row * rows.stride(0) * rows.element_size();
}

/// The ranks with the same seat on their hosts exchange over the network, all seats at once.
class HostCollectives final : public ShardCollectives {
 public:
  HostCollectives(std::shared_ptr<ShmChannel> host, std::unique_ptr<Collectives> network, int hosts)
      : host_(std::move(host)),
        network_(std::move(network)),
        hosts_(hosts),
        seats_(host_->size()),
        seat_(host_->rank()),
        trays_(Segment::share(*host_, "mesh", 2 * kTrayBytes * seats_)->map()) {}

  Wait all_gather(RowSets sets) override {
    RowSets ours;
    for (const at::Tensor& rows : sets) ours.push_back(rows.slice(0, seat_, std::nullopt, seats_));
    return [this, arrived = network_->all_gather(std::move(ours)), sets = std::move(sets)] {
      arrived();
      share_within_host(sets);
    };
  }

  WaitForSums reduce_scatter(RowSets sets, tensor::Pool& pool) override {
    // A sum in float16 could overflow where the mean does not.
    const double scale = !sets.empty() && sets[0].scalar_type() == at::kHalf ? seats_ : 1;
    if (unsent_.empty()) {
      RowSets partial;
      for (const at::Tensor& rows : sets) {
        partial.push_back(pool.empty({hosts_, rows.size(1)}, rows.scalar_type(), at::kCPU));
      }
      sum_within_host(sets, partial, 1 / scale);
      unsent_ = std::move(partial);
    }
    WaitForSums wait = network_->reduce_scatter(unsent_, pool);
    unsent_.clear();
    return [scale, wait = std::move(wait)] {
      std::vector<Addends> sums = wait();
      for (Addends& sum : sums) sum.scale *= scale;
      return sums;
    };
  }

 private:
  /// A rank has two trays and fills them in turn. When it comes back to one, a meeting has passed,
  /// so all have finished reading it.
  [[nodiscard]] std::byte* tray(int seat) const {
    return trays_.get() + (2 * int64_t{seat} + round_ % 2) * kTrayBytes;
  }

  [[nodiscard]] std::byte* data_of(const RowSets& sets, const Portion& portion, int seat) const {
    return row_data(sets[portion.set], int64_t{portion.host} * seats_ + seat) + portion.offset;
  }

  void share_within_host(const RowSets& sets) {
    for (const std::vector<Portion>& round : plan_rounds(sets, hosts_, kTrayBytes)) {
      ++round_;
      for (const Portion& portion : round) {
        std::memcpy(tray(seat_) + portion.place, data_of(sets, portion, seat_), portion.bytes);
      }
      host_->barrier("a gather");
      for (int seat = 0; seat < seats_; ++seat) {
        if (seat == seat_) continue;
        for (const Portion& portion : round) {
          std::memcpy(data_of(sets, portion, seat), tray(seat) + portion.place, portion.bytes);
        }
      }
    }
  }

  void sum_within_host(const RowSets& sets, const RowSets& partial, double scale) {
    const int64_t share = kTrayBytes / seats_ / tensor::align(1) * tensor::align(1);
    std::vector<const std::byte*> sources(seats_);
    for (const std::vector<Portion>& round : plan_rounds(sets, hosts_, share)) {
      ++round_;
      for (int seat = 0; seat < seats_; ++seat) {
        if (seat == seat_) continue;
        for (const Portion& portion : round) {
          std::memcpy(tray(seat_) + seat * share + portion.place, data_of(sets, portion, seat),
                      portion.bytes);
        }
      }
      host_->barrier("a reduction");
      for (const Portion& portion : round) {
        for (int seat = 0; seat < seats_; ++seat) {
          sources[seat] = seat == seat_ ? data_of(sets, portion, seat_)
                                        : tray(seat) + seat_ * share + portion.place;
        }
        const at::Tensor& target = partial[portion.set];
        tensor::sum({sources, target.scalar_type(), row_data(target, portion.host) + portion.offset,
                     target.scalar_type(), portion.bytes / target.element_size(), scale});
      }
    }
  }

  std::shared_ptr<ShmChannel> host_;
  std::unique_ptr<Collectives> network_;
  int hosts_;
  int seats_;
  int seat_;
  std::shared_ptr<std::byte> trays_;
  int64_t round_ = 0;
  /// The host's sums for a reduction that ran out of memory. Its other ranks will not meet again.
  RowSets unsent_;
};

/// The longest runs, of one length that divides `shards`, in which all ranks have the same host.
int seats_of(const std::vector<std::string>& hosts, int shards) {
  int seats = shards;
  for (size_t rank = 1; rank < hosts.size(); ++rank) {
    if (hosts[rank] != hosts[rank - 1]) seats = std::gcd(seats, static_cast<int>(rank));
  }
  return seats;
}

}  // namespace

std::unique_ptr<ShardCollectives> connect_host_collectives(const Connection& connection,
                                                           Channel& mesh_channel) {
  const Position& position = connection.position;
  const std::string host = concat(std::hash<std::string>{}(host_identity()));
  const int seats = seats_of(mesh_channel.all_gather("mesh", host), position.shards);
  if (seats < 2) return nullptr;

  const Peers& peers = connection.peers;
  const int seat = position.rank % seats;
  std::string obstacle;
  std::shared_ptr<ShmChannel> channel =
      ShmChannel::join(peers.evenly_spaced("host", position.rank - seat, seats, 1), obstacle);
  if (mesh_channel.any("mesh", !channel)) return nullptr;

  channel->answer_roll_calls(peers);
  const int hosts = position.shards / seats;
  const int first = position.rank - position.shard() + seat;
  return std::make_unique<HostCollectives>(
      std::move(channel),
      connect_collectives(connection, peers.evenly_spaced("seat", first, hosts, seats)), hosts);
}

}  // namespace shardkit::comm
