#include "order.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <deque>
#include <list>
#include <utility>

namespace checking {
namespace {

struct Device {
  std::recursive_mutex mutex;
  std::deque<Moment> streams = {Moment()};
  Moment host;
  std::list<std::pair<Launch, std::function<void()>>> awaited;
  std::map<std::string, Launch> latest;
  Counts counts;
  int64_t bytes = 0;
  double counted_from = 0;
  std::vector<std::string> reports;
};

Device& the_device() {
  static auto* const device = new Device;  // Tensors may be freed at exit.
  return *device;
}

Moment end_of_all_streams() {
  Moment end = the_device().host;
  for (const Moment& stream : the_device().streams) end.merge(stream);
  return end;
}

}  // namespace

void Moment::merge(const Moment& other) {
  launches.resize(std::max(launches.size(), other.launches.size()));
  for (size_t i = 0; i < other.launches.size(); ++i) {
    launches[i] = std::max(launches[i], other.launches[i]);
  }
  seconds = std::max(seconds, other.seconds);
}

uint64_t Moment::of(StreamId stream) const {
  return stream < std::ssize(launches) ? launches[stream] : 0;
}

std::unique_lock<std::recursive_mutex> lock() {
  return std::unique_lock(the_device().mutex);
}

StreamId new_stream() {
  the_device().streams.emplace_back();
  return std::ssize(the_device().streams) - 1;
}

StreamId& current_stream() {
  thread_local StreamId stream = 0;
  return stream;
}

const Moment& now(StreamId stream) {
  stream_waits(stream, the_device().host);
  return the_device().streams.at(stream);
}

const Moment& known_to_host() {
  return the_device().host;
}

Launch launch(StreamId stream, const std::string& name, int64_t bytes_written, double seconds) {
  Device& device = the_device();
  Moment& moment = device.streams.at(stream);
  moment.merge(device.host);
  moment.launches.resize(device.streams.size());
  moment.seconds += seconds;
  Counts::Kind& kind = device.counts.by_name[name];
  ++kind.launches;
  kind.bytes_written += bytes_written;
  return device.latest[name] = {stream, ++moment.launches[stream], name};
}

void stream_waits(StreamId stream, const Moment& moment) {
  the_device().streams.at(stream).merge(moment);
}

void host_waits(const Moment& moment) {
  Device& device = the_device();
  device.host.merge(moment);
  ++device.counts.host_waits;
  for (auto next = device.awaited.begin(); next != device.awaited.end();) {
    if (!next->first.is_before(device.host)) {
      ++next;
      continue;
    }
    const std::function<void()> action = std::move(next->second);
    next = device.awaited.erase(next);
    action();
  }
}

void host_waits_for_device() {
  host_waits(end_of_all_streams());
}

void when_known(const Launch& launch, std::function<void()> action) {
  the_device().awaited.emplace_back(launch, std::move(action));
}

bool has_waited_for(const std::string& name) {
  return the_device().latest.at(name).is_before(now(current_stream()));
}

Counts take_counts() {
  Device& device = the_device();
  Counts counts = std::exchange(device.counts, {.peak_bytes = device.bytes});
  const double end = end_of_all_streams().seconds;
  counts.seconds = end - std::exchange(device.counted_from, end);
  device.host.seconds = end;
  return counts;
}

void count_memory(int64_t bytes) {
  Device& device = the_device();
  device.bytes += bytes;
  device.counts.peak_bytes = std::max(device.counts.peak_bytes, device.bytes);
}

void report(const std::string& fault) {
  the_device().reports.push_back(fault);
  TORCH_CHECK(false, "checking device: ", fault);
}

std::vector<std::string> take_reports() {
  return std::exchange(the_device().reports, {});
}

}  // namespace checking
