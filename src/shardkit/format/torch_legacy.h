#pragma once

// What torch.save wrote before PyTorch 1.6, and still does when told not to write a zip. Five
// pickles come first: a magic number, a version, facts about the machine, the state, and the names
// of its storages. Each storage follows, as an 8-byte count of elements and then the elements.

#include <cstdint>
#include <string_view>

#include "shardkit/format/torch_archive.h"

namespace shardkit::format {

/// This much of a file's beginning shows whether it is in this format.
inline constexpr int64_t kLegacyTorchHeadBytes = 32;

bool is_legacy_torch_save(std::string_view head);

/// Reads and checks all but the storages' bytes, for which the format has no checksums.
TorchArchive parse_legacy_torch_save(const ReadRange& read, int64_t size, ExpansionBudget& budget);

}  // namespace shardkit::format
