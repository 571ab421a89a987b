#pragma once

#include <string>
#include <vector>

namespace shardkit::cli {

/// Runs `command` as `ranks` ranks on this host, until all have ended. Returns the status to exit
/// with, as a shell would give it: 0, the first failed rank's exit code, 128 plus the signal that
/// killed it, or 126 or 127 for a program that cannot be run or found.
int run(int ranks, const std::vector<std::string>& command);

}  // namespace shardkit::cli
