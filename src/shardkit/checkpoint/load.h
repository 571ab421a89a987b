#pragma once

#include <functional>
#include <memory>
#include <string>

#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/state/describe.h"
#include "shardkit/state/match.h"

// The steps of a load. Every rank must take them.
namespace shardkit::checkpoint {

/// Whose values a load gives of buffers that differed by rank.
enum class Buffers : uint8_t { kOwn, kLowestRanks };

/// Opens a checkpoint on every rank, once this process's background saves have ended.
std::unique_ptr<store::Source> open_source(const std::string& path, const Mesh& mesh,
                                           Buffers buffers = Buffers::kOwn);

/// Whether `open_source` has opened a checkpoint directly in this folder, in this process.
bool has_loaded_from(const std::string& folder);

/// Matches a request, lets `inspect` add its findings, and throws if any rank has a problem. The
/// warnings in the result are all ranks'.
state::Match agree_on_match(const StateDict& wanted, const store::Source& source, Channel& channel,
                            const std::function<void(state::Match&)>& inspect = {});

/// Reads a match's tensors. None of the caller's is written until every rank has verified all that
/// it needs.
void read_fills(const state::Match& match, store::Source& source, Channel& channel);

/// `load`, from a checkpoint that is open.
void load_from(const State& state, store::Source& source, const Mesh& mesh, const Options& options);

}  // namespace shardkit::checkpoint
