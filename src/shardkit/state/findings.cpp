#include "shardkit/state/findings.h"

#include <unordered_set>

#include "shardkit/base/fail.h"
#include "shardkit/base/wire.h"

namespace shardkit::state {
namespace {

std::string unite_lines(std::string_view lower, std::string_view higher) {
  std::unordered_set<std::string_view> seen;
  WireWriter out;
  for (const std::string_view message : {lower, higher}) {
    for (WireReader in(message); !in.done();) {
      const std::string_view line = in.get_bytes();
      if (seen.insert(line).second) out.put_bytes(line);
    }
  }
  return out.take();
}

std::string common_lines(std::string_view lower, std::string_view higher) {
  std::unordered_set<std::string_view> others;
  for (WireReader in(higher); !in.done();) others.insert(in.get_bytes());
  WireWriter out;
  for (WireReader in(lower); !in.done();) {
    if (const std::string_view line = in.get_bytes(); others.contains(line)) out.put_bytes(line);
  }
  return out.take();
}

std::vector<std::string> combine_lines(const std::vector<std::string>& mine, Channel& channel,
                                       std::string_view operation, const Channel::Merge& merge) {
  WireWriter out;
  for (const std::string& line : mine) out.put_bytes(line);
  const std::string all = channel.combine(operation, out.take(), merge);
  std::vector<std::string> lines;
  for (WireReader in(all); !in.done();) lines.emplace_back(in.get_bytes());
  return lines;
}

}  // namespace

std::vector<std::string> lines_of_any_rank(const std::vector<std::string>& mine, Channel& channel,
                                           std::string_view operation) {
  return combine_lines(mine, channel, operation, unite_lines);
}

std::vector<std::string> lines_of_all_ranks(const std::vector<std::string>& mine, Channel& channel,
                                            std::string_view operation) {
  return combine_lines(mine, channel, operation, common_lines);
}

void Findings::agree(Channel& channel, std::string_view operation) {
  std::vector<std::string> marked;
  for (const std::string& line : problems) marked.push_back("P" + line);
  for (const std::string& line : warnings) marked.push_back("W" + line);
  *this = {};
  for (const std::string& line : lines_of_any_rank(marked, channel, operation))
    (line.front() == 'P' ? problems : warnings).push_back(line.substr(1));
  throw_problems(operation);
}

void Findings::throw_problems(std::string_view operation) const {
  if (problems.empty()) return;
  if (problems.size() == 1) fail(operation, ": ", problems.front());
  std::string lines;
  for (const std::string& line : problems) lines.append("\n  ").append(line);
  fail(operation, ": ", problems.size(), " entries do not fit, and nothing was changed:", lines);
}

}  // namespace shardkit::state
