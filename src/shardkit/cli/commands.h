#pragma once

// The commands that work on checkpoints. Each prints its findings, as text or as one JSON object,
// and returns the status to exit with. Each throws if it cannot do its job.

#include <optional>
#include <string>

#include "shardkit/store/convert.h"
#include "shardkit/store/entries.h"

namespace shardkit::cli {

/// As with cmp and grep: 1 is an answer, that of a damaged checkpoint or of two that differ.
inline constexpr int kExitFinding = 1;
inline constexpr int kExitTrouble = 2;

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
