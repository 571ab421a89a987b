#pragma once

#include <memory>
#include <optional>
#include <string>

#include "shardkit/format/manifest.h"
#include "shardkit/store/source.h"

// Which save is the newest in a folder that has a manifest and files of another format. Times of
// modification cannot tell, since copies and hosts' clocks change them.
//
// A save of ours retires DCP's index, so one that lies beside a manifest came later, unless we
// wrote it: that one has a save's id, and is never newer than the manifest. Weights in
// other formats may be the user's only copy and are left as they are; the manifest has a sample of
// those that share a name with its tensors, so that later ones can be told from them.

namespace shardkit::store {

/// Notes what is in the folder, in the manifest that is about to be committed there.
void note_neighbours(io::FileSystem& files, const std::string& folder, format::Manifest& manifest);

/// Renames DCP's index, durably, so that no reader takes its checkpoint any more. Until that
/// happens, in one step, all still do. The manifest must be durable by then.
/// `successor`, unless it is empty, is the path of an index that takes its place in that step.
void retire_dcp(io::FileSystem& files, const std::string& folder, const std::string& successor);

/// The save that wrote the folder's .metadata, if one of ours did.
std::optional<uint64_t> own_dcp_id(io::FileSystem& files, const std::string& folder);
void remove_own_dcp(io::FileSystem& files, const std::string& folder);

/// Whether a DCP checkpoint in the folder stands before a manifest there.
bool has_live_dcp(io::FileSystem& files, const std::string& folder);

/// Opens the folder's DCP checkpoint if it is newer than the manifest; else null. Throws if that
/// cannot be told.
std::unique_ptr<Source> open_newer_dcp(io::FileSystem& files, const std::string& folder);

/// Opens the folder's foreign weights if they were written after the manifest, and have all of its
/// tensors. Null if they are older or have none of them; throws if they have only some.
std::unique_ptr<Source> open_newer_weights(io::FileSystem& files, const std::string& folder);

}  // namespace shardkit::store
