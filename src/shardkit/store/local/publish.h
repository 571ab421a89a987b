#pragma once

#include <cstdint>
#include <string>

#include "shardkit/store/local/hosts.h"
#include "shardkit/store/save.h"

namespace shardkit::store::local {

/// Writes a rank's snapshots to its own host and the next. For one thread at a time.
class Publisher {
 public:
  explicit Publisher(const Hosts& hosts) : hosts_(&hosts) {}

  /// Memory in this rank's slot for the tensors of the next snapshot. Every slot of the snapshot
  /// `keep` is spared, here and in `publish`.
  io::MutableBytes reserve(int64_t size, uint64_t keep);

  /// Every rank must call it. If the tensors are not in reserved memory, it copies them. It returns
  /// once both slots are sealed, and throws on this rank alone if one cannot be.
  void publish(const Snapshot& snapshot, bool is_reserved, const Label& label, uint64_t keep,
               Channel& channel);

  void unmap() { slots_ = {}; }

 private:
  const Hosts* hosts_;
  SlotWriter slots_;
  PlanCache plans_;
};

}  // namespace shardkit::store::local
