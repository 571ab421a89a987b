#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/channel.h"

namespace shardkit::state {

/// What stands in the way of a load, and what the user should know of it: a line for each entry.
struct Findings {
  std::vector<std::string> problems;
  std::vector<std::string> warnings;

  /// Joins all ranks' lines, and throws on all if there is a problem. Every rank must call it.
  void agree(Channel& channel, std::string_view operation);
  void throw_problems(std::string_view operation) const;
};

/// In the order of the lowest rank that has each. Every rank must make these calls.
std::vector<std::string> lines_of_any_rank(const std::vector<std::string>& mine, Channel& channel,
                                           std::string_view operation);
std::vector<std::string> lines_of_all_ranks(const std::vector<std::string>& mine, Channel& channel,
                                            std::string_view operation);

}  // namespace shardkit::state
