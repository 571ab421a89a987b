#pragma once

// Carries slots between hosts, over one TCP connection for each request.

#include <chrono>
#include <cstdint>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "shardkit/io/socket.h"
#include "shardkit/store/local/slot.h"

namespace shardkit::store::local {

/// How to reach a rank's server.
struct Contact {
  io::Endpoint endpoint;
  uint64_t token = 0;  ///< Only the job's ranks know it.
};

/// Keeps other hosts' copies in this host's folder, and serves any slot there, on its own threads.
class SlotServer {
 public:
  SlotServer(std::string folder, const std::string& address, std::chrono::milliseconds patience);
  SlotServer(const SlotServer&) = delete;
  SlotServer& operator=(const SlotServer&) = delete;
  ~SlotServer();

  [[nodiscard]] const Contact& contact() const { return contact_; }
  /// Gives back the memory of slots that have been deleted. No copy may be arriving.
  void unmap();

 private:
  struct Pair {
    std::mutex mutex;  ///< Held while a copy arrives.
    SlotWriter writer;
    int64_t sequence = -1;
  };

  void accept_requests(const std::stop_token& stop);
  void serve(const io::Socket& link);

  std::string folder_;
  std::chrono::milliseconds patience_;
  io::Socket listener_;
  Contact contact_;
  std::mutex mutex_;  ///< Guards the map.
  std::map<int64_t, Pair> pairs_;
  std::jthread acceptor_;
};

/// Returns once the copy is sealed there. It spares the slot that holds the snapshot `keep`.
void send_copy(const Contact& to, std::chrono::milliseconds patience, int64_t index, uint64_t keep,
               const Label& label, std::span<const io::Bytes> data_file, std::string_view manifest);

/// Passes a slot of this host on.
void send_copy(const Contact& to, std::chrono::milliseconds patience, int64_t index,
               const SlotReader& slot);

/// Reads from the data file in a slot.
void fetch_range(const Contact& from, std::chrono::milliseconds patience, SlotName slot,
                 int64_t offset, io::MutableBytes target);

}  // namespace shardkit::store::local
