#include "shardkit/fsdp/summary.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "shardkit/base/fail.h"

namespace shardkit {
namespace {

std::string printable(const std::string& name) {
  const std::string quoted = quote(name);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace

std::string to_string(const std::vector<UnitSummary>& units) {
  UnitSummary total{.name = "total"};
  size_t width = total.name.size();
  for (const UnitSummary& unit : units) width = std::max(width, printable(unit.name).size());

  std::ostringstream out;
  const auto line = [&](const std::string& name, const auto&... cells) {
    out << std::left << std::setw(static_cast<int>(width)) << name << std::right;
    ((out << std::setw(11) << cells), ...);
    out << '\n';
  };
  const auto row = [&](const UnitSummary& unit) {
    const auto mib = [](int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
    line(printable(unit.name), unit.gathers, mib(unit.bytes_gathered), 1e3 * unit.gather_seconds,
         unit.reductions, mib(unit.bytes_reduced), 1e3 * unit.reduce_seconds, mib(unit.shard_bytes),
         mib(unit.whole_bytes));
  };
  out << std::fixed << std::setprecision(1);
  line("unit", "gathers", "MiB in", "wait ms", "reductions", "MiB out", "wait ms", "shard MiB",
       "whole MiB");
  for (const UnitSummary& unit : units) {
    row(unit);
    total.gathers += unit.gathers;
    total.reductions += unit.reductions;
    total.bytes_gathered += unit.bytes_gathered;
    total.bytes_reduced += unit.bytes_reduced;
    total.gather_seconds += unit.gather_seconds;
    total.reduce_seconds += unit.reduce_seconds;
    total.shard_bytes += unit.shard_bytes;
    total.whole_bytes += unit.whole_bytes;
  }
  row(total);
  return out.str();
}

}  // namespace shardkit
