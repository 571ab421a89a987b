#include "shardkit/fsdp/pass_header.h"

#include <algorithm>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/schedule/bits.h"

namespace shardkit::fsdp {
namespace {

std::string encode_header(const PassHeader& header) {
  std::string bits;
  schedule::set_bits(bits, 0, header.flags);
  WireWriter out;
  out.put(header.purpose).put(header.prefetch).put(header.schedule).put_bytes(bits);
  return out.put(header.signature).put_bytes(header.writes).put_bytes(header.problem).take();
}

PassHeader decode_header(std::string_view bytes, size_t flags) {
  WireReader in(bytes);
  return {in.get<comm::GatherFor>(),  in.get<int>(),
          in.get<uint64_t>(),         schedule::get_bits(std::string(in.get_bytes()), 0, flags),
          in.get<uint64_t>(),         std::string(in.get_bytes()),
          std::string(in.get_bytes())};
}

std::string unequal_writes(std::string_view a, std::string_view b) {
  if (a.size() < b.size()) std::swap(a, b);
  const std::string_view before = a.substr(0, std::ranges::mismatch(a, b).in1 - a.begin());
  const std::string_view line = a.substr(before.rfind('\n') + 1);
  return concat("ranks made different writes to ", line.substr(0, line.rfind(' ', line.find('\n'))),
                " while it was gathered between passes, and each has kept only its own rows. "
                "Write the same on every rank, or call reshard() first and write to the shards");
}

PassHeader merge_headers(PassHeader a, const PassHeader& b) {
  if (a.problem.empty()) a.problem = b.problem;
  if (a.problem.empty() && a.signature != b.signature) {
    a.problem =
        "ranks differ in which parameters require gradients, in their dtypes, or in the units "
        "that they still hold";
  }
  if (a.problem.empty() && a.writes != b.writes) a.problem = unequal_writes(a.writes, b.writes);
  if (a.schedule != b.schedule) a.schedule = 0;
  a.prefetch = std::min(a.prefetch, b.prefetch);
  a.purpose = std::min(a.purpose, b.purpose);
  for (size_t i = 0; i < a.flags.size(); ++i) a.flags[i] = a.flags[i] || b.flags[i];
  return a;
}

}  // namespace

void PassHeader::noting_problems(const Channel& channel, const std::function<void()>& work) {
  try {
    work();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    problem = concat("rank ", channel.rank(), ": ", error.what());
  } catch (const c10::Error& error) {
    problem = concat("rank ", channel.rank(), ": ", error.what_without_backtrace());
  }
}

PassHeader PassHeader::agree(Channel& channel, const std::string& operation) const {
  const auto decode = [&](std::string_view bytes) { return decode_header(bytes, flags.size()); };
  PassHeader all = decode(channel.combine(operation, encode_header(*this), [&](auto a, auto b) {
    return encode_header(merge_headers(decode(a), decode(b)));
  }));
  if (!all.problem.empty()) fail(operation, ": ", all.problem);
  return all;
}

}  // namespace shardkit::fsdp
