#pragma once

#include <string>
#include <vector>

namespace shardkit::state {

/// The end of the error for the key `wanted`, one of the `missing`: the saved key that is most like
/// it, and the renaming that would find others too. Empty if none is near.
std::string suggest_key(const std::string& wanted, const std::vector<std::string>& missing,
                        const std::vector<std::string>& saved);

}  // namespace shardkit::state
