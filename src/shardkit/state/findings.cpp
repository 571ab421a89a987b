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

}  // namespace

void Findings::agree(Channel& channel, std::string_view operation) {
  WireWriter out;
  for (const std::string& line : problems) out.put_bytes("P" + line);
  for (const std::string& line : warnings) out.put_bytes("W" + line);
  const std::string all = channel.combine(operation, out.take(), unite_lines);
  *this = {};
  for (WireReader in(all); !in.done();) {
    const std::string_view line = in.get_bytes();
    (line.front() == 'P' ? problems : warnings).emplace_back(line.substr(1));
  }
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
