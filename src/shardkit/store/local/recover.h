#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/store/local/hosts.h"
#include "shardkit/store/source.h"
#include "shardkit/store/steps.h"

namespace shardkit::store::local {

struct Recovered {
  std::optional<Label> label;  ///< Rank 0's. Nothing if no snapshot is covered.
  /// It reads from this host where it can. The other hosts' ranks must stay until it is done.
  std::unique_ptr<Source> source;
  bool has_two_copies = false;          ///< Of every part, or one if there is only one host.
  std::vector<PassedOver> passed_over;  ///< Newer snapshots.
};

/// Finds the run's newest snapshot of which every rank's part verifies somewhere. Every rank must
/// call it, and gets the same.
Recovered recover(const Hosts& hosts, const std::string& root, io::FileSystem& files,
                  Channel& channel);

}  // namespace shardkit::store::local
