#include "shardkit/optim/muon_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "shardkit/base/wire.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::optim {
namespace {

using Triple = std::array<int64_t, 3>;

/// For a lone matrix, `first` is what it has as a stack.
Triple as_stack(const layout::Shape& values, int64_t first) {
  return {values.size() == 3 ? values[0] : first, values.end()[-2], values.back()};
}

struct Matrix {
  size_t param;
  const std::vector<MatrixLayout::Tile>* tiles;
  /// Equal for those that can share a batch: the multiplications, rows, columns and variant.
  std::tuple<double, int64_t, int64_t, size_t> kind;

  [[nodiscard]] int64_t numel() const { return std::get<1>(kind) * std::get<2>(kind); }
};

/// The dearest first, each to the holder that has least so far.
std::vector<std::vector<Matrix>> assign_owners(const std::vector<PlannedParam>& params, int ranks) {
  std::vector<Matrix> matrices;
  for (size_t i = 0; i < params.size(); ++i) {
    const auto& [layout, steps, variant] = params[i];
    const auto side = static_cast<double>(std::min(layout->rows, layout->columns));
    const auto length = static_cast<double>(std::max(layout->rows, layout->columns));
    const double cost = (static_cast<double>(steps) * side * (2 * length + side) + length) * side;
    for (const auto& tiles : layout->matrices) {
      if (!tiles.empty())
        matrices.push_back({i, &tiles, {cost, layout->rows, layout->columns, variant}});
    }
  }
  std::ranges::stable_sort(matrices, std::greater{}, &Matrix::kind);
  std::vector<std::vector<Matrix>> owned(ranks);
  std::vector<double> work(ranks);
  for (const Matrix& matrix : matrices) {
    int owner = matrix.tiles->front().holders.front();
    for (const MatrixLayout::Tile& tile : *matrix.tiles) {
      for (const int holder : tile.holders) owner = work[holder] < work[owner] ? holder : owner;
    }
    work[owner] += std::get<0>(matrix.kind);
    owned[owner].push_back(matrix);
  }
  return owned;
}

/// Enough rounds that most of the exchange overlaps the products, and each of bounded memory.
int64_t elements_in_a_round(const std::vector<Matrix>& owned) {
  int64_t total = 0;
  for (const Matrix& matrix : owned) total += matrix.numel();
  return std::clamp(total / 6, int64_t{1} << 19, int64_t{1} << 25);
}

void add_transfers(MuonRound& round, const Matrix& matrix, int owner, int rank) {
  for (const MatrixLayout::Tile& tile : *matrix.tiles) {
    const int64_t rows = tile.box.sizes[0];
    const int64_t columns = tile.box.sizes[1];
    // The nearest in number is the likeliest to be on the owner's host.
    const int source =
        std::ranges::min(tile.holders, {}, [&](int r) { return std::abs(r - owner); });
    const Transfer::Piece local{owner, matrix.param, tile.local_offsets, rows, columns};
    if (source == rank) round.to_owners.pieces.push_back(local);
    if (std::ranges::binary_search(tile.holders, rank)) round.from_owners.pieces.push_back(local);
    if (owner != rank) continue;
    const auto in_batch = [&](int peer) {
      const Triple at = {round.batches.back().count - 1, tile.box.offsets[0], tile.box.offsets[1]};
      return Transfer::Piece{peer, round.batches.size() - 1, at, rows, columns};
    };
    round.from_holders.pieces.push_back(in_batch(source));
    for (const int holder : tile.holders) round.to_holders.pieces.push_back(in_batch(holder));
  }
}

void lay_out(Transfer& transfer, int ranks) {
  std::ranges::stable_sort(transfer.pieces, {}, &Transfer::Piece::peer);
  transfer.sizes.assign(ranks, 0);
  for (const auto& piece : transfer.pieces)
    transfer.sizes[piece.peer] += piece.rows * piece.columns;
}

}  // namespace

void check_muon_shape(const layout::Shape& shape) {
  if (shape.size() == 2 || shape.size() == 3) return;
  fail("Muon takes matrices and stacks of them, not a parameter of ", shape.size(),
       " dimensions; give that to another optimizer");
}

MatrixLayout::MatrixLayout(Channel& channel, const layout::Shape& shape,
                           const std::vector<Part>& parts) {
  check_muon_shape(shape);
  const Triple whole = as_stack(shape, 1);
  rows = whole[1];
  columns = whole[2];
  matrices.resize(whole[0]);
  WireWriter out;
  for (const auto& [box, local_offsets] : parts) {
    if (box.empty()) continue;
    for (const Triple& triple :
         {as_stack(box.offsets, 0), as_stack(box.sizes, 1), as_stack(local_offsets, 0)}) {
      for (const int64_t value : triple) out.put(value);
    }
  }
  const std::vector<std::string> all =
      channel.all_gather("Muon's layout of " + layout::to_string(shape), out.take());
  std::map<Triple, size_t> tile_at;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (WireReader in(all[rank]); !in.done();) {
      const auto next = [&] {
        return Triple{in.get<int64_t>(), in.get<int64_t>(), in.get<int64_t>()};
      };
      const auto [offsets, sizes, local] = std::array{next(), next(), next()};
      for (int64_t i = 0; i < sizes[0]; ++i) {
        std::vector<Tile>& tiles = matrices.at(offsets[0] + i);
        const auto [at, is_new] =
            tile_at.try_emplace({offsets[0] + i, offsets[1], offsets[2]}, tiles.size());
        if (is_new) tiles.push_back({{{offsets[1], offsets[2]}, {sizes[1], sizes[2]}}});
        Tile& tile = tiles[at->second];
        tile.holders.push_back(rank);
        if (rank == channel.rank()) tile.local_offsets = {local[0] + i, local[1], local[2]};
      }
    }
  }
  for (const std::vector<Tile>& tiles : matrices) {
    std::vector<layout::Box> boxes;
    for (const Tile& tile : tiles) boxes.push_back(tile.box);
    layout::check_cover({rows, columns}, boxes);
  }
}

std::vector<MuonRound> plan_muon(const std::vector<PlannedParam>& params, int rank, int ranks) {
  const std::vector<std::vector<Matrix>> owned = assign_owners(params, ranks);
  std::vector<MuonRound> rounds;
  for (int owner = 0; owner < ranks; ++owner) {
    const int64_t limit = elements_in_a_round(owned[owner]);
    size_t number = 0;
    int64_t filled = 0;
    const Matrix* previous = nullptr;
    for (const Matrix& matrix : owned[owner]) {
      if (filled >= limit) std::tie(number, filled) = std::pair(number + 1, 0);
      if (number == rounds.size()) rounds.emplace_back();
      MuonRound& round = rounds[number];
      if (owner == rank) {
        if (filled == 0 || previous->kind != matrix.kind) round.batches.push_back({matrix.param});
        ++round.batches.back().count;
      }
      add_transfers(round, matrix, owner, rank);
      filled += matrix.numel();
      previous = &matrix;
    }
  }
  for (MuonRound& round : rounds) {
    for (Transfer* each :
         {&round.to_owners, &round.from_holders, &round.to_holders, &round.from_owners}) {
      lay_out(*each, ranks);
    }
  }
  return rounds;
}

}  // namespace shardkit::optim
