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
  std::optional<Label> label;  ///< Nothing if no snapshot is covered.
  /// It reads from this host where it can. The other hosts' ranks must stay until it is done.
  std::unique_ptr<Source> source;
  /// Sends each part that only one host has to the next. Every rank must call it. Returns why that
  /// failed, if it did.
  std::function<std::string()> add_second_copies;
  int64_t saved_step = -1;              ///< As in the lineage.
  std::string trouble;                  ///< Why a host's snapshots could not be looked at.
  std::vector<PassedOver> passed_over;  ///< Newer snapshots.
};

/// Finds the run's newest snapshot of which every rank's part verifies somewhere. Every rank must
/// call it, and gets the same.
Recovered recover(const Hosts& hosts, const std::string& root, io::FileSystem& files,
                  Channel& channel);

}  // namespace shardkit::store::local
