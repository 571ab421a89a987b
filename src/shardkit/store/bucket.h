#pragma once

// folder.h's commit and deletions, for a folder in an object store.

#include <chrono>
#include <memory>
#include <string>

#include "shardkit/io/object_store.h"
#include "shardkit/store/folder.h"

namespace shardkit::store::bucket {

/// A save that has given no sign of life for this long may be cancelled.
inline constexpr std::chrono::seconds kLeaseTime{120};

std::unique_ptr<Claim> claim(io::ObjectStore& store, const std::string& folder);
void clear_leftovers(io::ObjectStore& store, const std::string& folder, Unclaimed unclaimed);
void remove_checkpoint(io::ObjectStore& store, const std::string& folder);

}  // namespace shardkit::store::bucket
