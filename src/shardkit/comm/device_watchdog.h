#pragma once

#include <memory>
#include <string>

#include "shardkit/comm/peers.h"
#include "shardkit/tensor/stream.h"

namespace shardkit::comm {

/// A rank that is lost leaves the others' devices waiting in a collective, and their hosts
/// anywhere. So a thread watches, and at the timeout prints who is missing. The backend's own
/// watchdog, which ends the process, is given `kGrace` longer.
class DeviceWatchdog {
 public:
  static constexpr std::chrono::seconds kGrace{30};

  /// `everybody` are those who answer a roll call: the whole mesh.
  explicit DeviceWatchdog(const Peers& everybody);

  /// The mark follows a collective.
  void expect(tensor::Mark mark);
  /// Empty unless one has not finished.
  [[nodiscard]] std::string verdict() const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace shardkit::comm
