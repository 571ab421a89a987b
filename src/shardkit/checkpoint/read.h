#pragma once

#include <functional>
#include <memory>
#include <string>

#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/state/match.h"

namespace shardkit::checkpoint {

/// Opens a checkpoint on every rank, once the mesh's background save has ended.
std::unique_ptr<store::Source> open_source(const std::string& path, const Mesh& mesh);

/// Matches a request, lets `inspect` add its findings, and reads the tensors if no rank has a
/// problem. Every rank must call it. The warnings in the result are all ranks'.
state::Match read_request(const StateDict& wanted, store::Source& source, Channel& channel,
                          const std::function<void(state::Match&)>& inspect = {});

/// `load`, from a checkpoint that is open.
void load_from(const State& state, store::Source& source, const Mesh& mesh, const Options& options);

}  // namespace shardkit::checkpoint
