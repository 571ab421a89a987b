#pragma once

// The tool's commands. Each returns the status to exit with, and throws if it cannot do its job.
// Those that work on checkpoints print their findings, as text or as one JSON object.

#include <optional>
#include <string>

#include "shardkit/store/convert.h"
#include "shardkit/store/entries.h"

namespace shardkit::cli {

/// As with cmp and grep: 1 is an answer, that of a damaged checkpoint or of two that differ.
inline constexpr int kExitFinding = 1;
inline constexpr int kExitTrouble = 2;

/// Runs `command` as `ranks` ranks on this host, until all have ended. Returns the status to exit
/// with, as a shell would give it: 0, the first failed rank's exit code, 128 plus the signal that
/// killed it, or 126 or 127 for a program that cannot be run or found. A job that fails is started
/// again, so many times, unless it was asked to end.
int run(int ranks, int max_restarts, const std::vector<std::string>& command);

int inspect(const std::string& path, bool json);

int verify(const std::string& path, bool json);

struct DiffOptions {
  store::Selection selection;
  /// Tensors whose elements differ by no more than this are the same.
  double tolerance = 0;
  bool ignore_dtypes = false;
};

int diff(const std::string& first, const std::string& second, const DiffOptions& options,
         bool json);

int convert(const std::string& source, const std::string& destination,
            store::ConvertOptions options, bool json);

}  // namespace shardkit::cli
