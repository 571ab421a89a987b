#pragma once

// The checking device runs every operator at once, and keeps a vector clock for each stream to say
// what a real device could have reordered. One lock guards all of it.

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace checking {

using StreamId = int64_t;

/// A point in the work: how many launches of each stream lie before it, and the modelled time.
struct Moment {
  std::vector<uint64_t> launches;
  double seconds = 0;

  void merge(const Moment& other);
  [[nodiscard]] uint64_t of(StreamId stream) const;
};

struct Launch {
  StreamId stream = 0;
  uint64_t number = 0;
  std::string name;

  [[nodiscard]] bool is_before(const Moment& moment) const { return moment.of(stream) >= number; }
};

struct Counts {
  struct Kind {
    int64_t launches = 0;
    int64_t bytes_written = 0;
  };

  std::map<std::string, Kind> by_name;
  int64_t host_waits = 0;
  int64_t peak_bytes = 0;
  double seconds = 0;  ///< Modelled, with a host that takes no time.
};

std::unique_lock<std::recursive_mutex> lock();

StreamId new_stream();
StreamId& current_stream();  ///< Of this thread.

/// Where the stream's next launch would begin.
const Moment& now(StreamId stream);
/// What the host has seen finish.
const Moment& known_to_host();

Launch launch(StreamId stream, const std::string& name, int64_t bytes_written, double seconds);
void stream_waits(StreamId stream, const Moment& moment);
void host_waits(const Moment& moment);
void host_waits_for_device();
/// Runs `action` once the host has seen the launch finish.
void when_known(const Launch& launch, std::function<void()> action);

/// Whether the current stream is ordered after the last launch of that name.
bool has_waited_for(const std::string& name);

/// Since the last call.
Counts take_counts();
void count_memory(int64_t bytes);

/// Notes a fault, for `take_reports`, and throws it.
[[noreturn]] void report(const std::string& fault);
std::vector<std::string> take_reports();

}  // namespace checking
