#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "shardkit/comm/transports.h"
#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {
namespace {

/// What a rank hands over between two barriers. Small enough to stay in the cache.
constexpr int64_t kBufferBytes = int64_t{2} << 20;

/// A run of bytes in the rows that belong to one host's ranks, and its place on a buffer.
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

/// The ranks with the same local rank exchange over the network, all of them at once.
class HostCollectives final : public ShardCollectives {
 public:
  HostCollectives(std::shared_ptr<ShmChannel> host, std::unique_ptr<Collectives> network, int hosts)
      : host_(std::move(host)),
        network_(std::move(network)),
        hosts_(hosts),
        local_size_(host_->size()),
        local_rank_(host_->rank()),
        buffers_(Segment::share(*host_, "mesh", 2 * kBufferBytes * local_size_)->map()) {}

  Wait all_gather(RowSets sets) override {
    RowSets ours;
    for (const at::Tensor& rows : sets)
      ours.push_back(rows.slice(0, local_rank_, std::nullopt, local_size_));
    return [this, arrived = network_->all_gather(std::move(ours)), sets = std::move(sets)] {
      arrived();
      share_within_host(sets);
    };
  }

  WaitForSums reduce_scatter(RowSets sets, tensor::Pool& pool) override {
    return reduce(sets, pool, &ShardCollectives::reduce_scatter);
  }

  /// Only what crosses the network is rounded.
  WaitForSums reduce_scatter_int8(RowSets sets, tensor::Pool& pool) override {
    return reduce(sets, pool, &ShardCollectives::reduce_scatter_int8);
  }

 private:
  WaitForSums reduce(const RowSets& sets, tensor::Pool& pool,
                     WaitForSums (ShardCollectives::*between_hosts)(RowSets, tensor::Pool&)) {
    // A sum in float16 could overflow where the mean does not.
    const double scale = !sets.empty() && sets[0].scalar_type() == at::kHalf ? local_size_ : 1;
    if (unsent_.empty()) {
      RowSets partial;
      for (const at::Tensor& rows : sets) {
        partial.push_back(pool.empty({hosts_, rows.size(1)}, rows.scalar_type(), at::kCPU));
      }
      sum_within_host(sets, partial, 1 / scale);
      unsent_ = std::move(partial);
    }
    WaitForSums wait = std::invoke(between_hosts, *network_, unsent_, pool);
    unsent_.clear();
    return [scale, wait = std::move(wait)] {
      std::vector<Addends> sums = wait();
      for (Addends& sum : sums) sum.scale *= scale;
      return sums;
    };
  }

  /// A rank has two buffers and fills them in turn. When it comes back to one, a barrier has
  /// passed, so all have finished reading it.
  [[nodiscard]] std::byte* buffer(int local_rank) const {
    return buffers_.get() + (2 * int64_t{local_rank} + round_ % 2) * kBufferBytes;
  }

  [[nodiscard]] std::byte* data_of(const RowSets& sets, const Portion& portion,
                                   int local_rank) const {
    return row_data(sets[portion.set], int64_t{portion.host} * local_size_ + local_rank) +
           portion.offset;
  }

  void share_within_host(const RowSets& sets) {
    for (const std::vector<Portion>& round : plan_rounds(sets, hosts_, kBufferBytes)) {
      ++round_;
      for (const Portion& portion : round) {
        std::memcpy(buffer(local_rank_) + portion.place, data_of(sets, portion, local_rank_),
                    portion.bytes);
      }
      host_->barrier("a gather");
      for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
        if (local_rank == local_rank_) continue;
        for (const Portion& portion : round) {
          std::memcpy(data_of(sets, portion, local_rank), buffer(local_rank) + portion.place,
                      portion.bytes);
        }
      }
    }
  }

  void sum_within_host(const RowSets& sets, const RowSets& partial, double scale) {
    const int64_t share = kBufferBytes / local_size_ / tensor::align(1) * tensor::align(1);
    std::vector<const std::byte*> sources(local_size_);
    for (const std::vector<Portion>& round : plan_rounds(sets, hosts_, share)) {
      ++round_;
      for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
        if (local_rank == local_rank_) continue;
        for (const Portion& portion : round) {
          std::memcpy(buffer(local_rank_) + local_rank * share + portion.place,
                      data_of(sets, portion, local_rank), portion.bytes);
        }
      }
      host_->barrier("a reduction");
      for (const Portion& portion : round) {
        for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
          sources[local_rank] = local_rank == local_rank_
                                    ? data_of(sets, portion, local_rank_)
                                    : buffer(local_rank) + local_rank_ * share + portion.place;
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
  int local_size_;
  int local_rank_;
  std::shared_ptr<std::byte> buffers_;
  int64_t round_ = 0;
  /// The host's sums for a reduction that ran out of memory. Its other ranks will not meet again.
  RowSets unsent_;
};

/// The longest runs, of one length that divides `shards`, in which all ranks have the same host.
int ranks_per_host(const std::vector<std::string>& hosts, int shards) {
  int local_size = shards;
  for (size_t rank = 1; rank < hosts.size(); ++rank) {
    if (hosts[rank] != hosts[rank - 1]) local_size = std::gcd(local_size, static_cast<int>(rank));
  }
  return local_size;
}

}  // namespace

std::unique_ptr<ShardCollectives> connect_host_collectives(const Connection& connection,
                                                           Channel& mesh_channel) {
  const Position& position = connection.position;
  const std::string host = concat(std::hash<std::string>{}(host_identity()));
  const int local_size = ranks_per_host(mesh_channel.all_gather("mesh", host), position.shards);
  if (local_size < 2) return nullptr;

  const Peers& peers = connection.peers;
  const int local_rank = position.rank % local_size;
  std::string obstacle;
  std::shared_ptr<ShmChannel> channel = ShmChannel::join(
      peers.evenly_spaced("host", position.rank - local_rank, local_size, 1), obstacle);
  if (mesh_channel.any("mesh", !channel)) return nullptr;

  channel->answer_roll_calls(peers);
  const int hosts = position.shards / local_size;
  const int first = position.rank - position.shard() + local_rank;
  return std::make_unique<HostCollectives>(
      std::move(channel),
      connect_collectives(connection, peers.evenly_spaced("local_rank", first, hosts, local_size)),
      hosts);
}

}  // namespace shardkit::comm
