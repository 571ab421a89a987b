#pragma once

// Which rank orthogonalises which matrix, and what travels for that. A parameter is a stack of
// matrices here, mostly of one.

#include <array>
#include <cstdint>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/layout/box.h"

namespace shardkit::optim {

/// Throws unless it has two or three dimensions.
void check_muon_shape(const layout::Shape& shape);

/// Where all ranks hold the matrices of a parameter. Parameters that are sharded alike share one.
struct MatrixLayout {
  /// A box of the full parameter, and where it is in the local shard.
  struct Part {
    layout::Box box;
    layout::Shape local_offsets;
  };

  struct Tile {
    layout::Box box;           ///< Within its matrix.
    std::vector<int> holders;  ///< In ascending order. Replicas hold the same tile.
    std::array<int64_t, 3> local_offsets = {};  ///< If this rank is one of them.
  };

  /// Every rank must call it, with the parts that it holds.
  MatrixLayout(Channel& channel, const layout::Shape& shape, const std::vector<Part>& parts);

  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<std::vector<Tile>> matrices;
};

/// This rank's side of an all-to-all.
struct Transfer {
  /// A tile, in one of a list of stacks.
  struct Piece {
    int peer = 0;
    size_t stack = 0;
    std::array<int64_t, 3> offsets = {};
    int64_t rows = 0;
    int64_t columns = 0;
  };

  std::vector<Piece> pieces;   ///< As they lie in the buffer, which is by peer.
  std::vector<int64_t> sizes;  ///< In elements, for each peer.
};

/// Every owner takes some of its matrices in each round.
struct MuonRound {
  /// Matrices that go through the same products.
  struct Batch {
    size_t param = 0;  ///< One that has their shape and options.
    int64_t count = 0;
  };

  std::vector<Batch> batches;
  // In the order of their use. The first and the last list pieces of shards; the others, of
  // batches.
  Transfer to_owners, from_holders, to_holders, from_owners;
};

struct PlannedParam {
  const MatrixLayout* layout = nullptr;
  int64_t steps = 0;   ///< Of Newton-Schulz.
  size_t variant = 0;  ///< Equal for parameters with the same Newton-Schulz options.
};

/// The owners are the same on all ranks, and have about equal work. Each holds a tile of its
/// matrix, so an expert that lies on one rank stays there.
std::vector<MuonRound> plan_muon(const std::vector<PlannedParam>& params, int rank, int ranks);

}  // namespace shardkit::optim
