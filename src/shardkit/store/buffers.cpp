#include "shardkit/store/buffers.h"

#include <map>
#include <set>
#include <unordered_set>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"

namespace shardkit::store {
namespace {

/// A box of a buffer, as some rank has it.
struct BufferBox {
  int64_t number = 0;
  DType dtype = DType::kFloat32;
  layout::Shape shape;
  layout::Shape offsets;
  layout::Shape sizes;

  auto operator<=>(const BufferBox&) const = default;
};

struct BoxHolders {
  uint64_t checksum = 0;  ///< Of the lowest rank's bytes.
  bool differ = false;
  std::vector<layout::Range> ranks;
};

using BufferSurvey = std::map<BufferBox, BoxHolders>;

std::string encode_survey(const BufferSurvey& survey) {
  WireWriter out;
  for (const auto& [box, holders] : survey) {
    out.put(box.number).put(box.dtype).put(box.shape).put(box.offsets).put(box.sizes);
    out.put(holders.checksum).put(holders.differ).put(holders.ranks);
  }
  return out.take();
}

/// Adds the message of ranks that are higher than any in `survey`.
void add_to_survey(BufferSurvey& survey, std::string_view message) {
  for (WireReader in(message); !in.done();) {
    BufferBox box{in.get<int64_t>(), in.get<DType>(), in.get_list(), in.get_list(), in.get_list()};
    const auto sum = in.get<uint64_t>();
    BoxHolders& holders = survey.try_emplace(std::move(box), BoxHolders{sum}).first->second;
    holders.differ |= in.get<bool>() || holders.checksum != sum;
    std::vector<layout::Range>& ranks = holders.ranks;
    for (const layout::Range& run : in.get_list<layout::Range>()) {
      if (!ranks.empty() && ranks.back().offset + ranks.back().size == run.offset) {
        ranks.back().size += run.size;
      } else {
        ranks.push_back(run);
      }
    }
  }
}

std::string merge_surveys(std::string_view lower, std::string_view higher) {
  BufferSurvey survey;
  add_to_survey(survey, lower);
  add_to_survey(survey, higher);
  return encode_survey(survey);
}

std::map<BufferBox, const std::byte*> own_buffer_boxes(std::span<const Leaf> leaves) {
  std::map<BufferBox, const std::byte*> boxes;
  for (const Leaf& leaf : leaves) {
    const LocalTensor& tensor = *leaf.tensor;
    if (!tensor.may_differ) continue;
    const auto add = [&](const layout::Box& box, const std::byte* data) {
      boxes.insert({{leaf.number, tensor.dtype, tensor.shape, box.offsets, box.sizes}, data});
    };
    // A buffer with no elements has no pieces, and must still come back in its shape.
    if (layout::numel(tensor.shape) == 0) add(layout::Box::whole(tensor.shape), nullptr);
    for (const Piece& piece : tensor.pieces) {
      if (!piece.box.empty()) add(piece.box, piece.data);
    }
  }
  return boxes;
}

std::set<int64_t> differing_buffers(const BufferSurvey& survey) {
  std::set<int64_t> numbers;
  const BufferBox* previous = nullptr;
  for (const auto& [box, holders] : survey) {
    const bool other_form = previous != nullptr && previous->number == box.number &&
                            (previous->dtype != box.dtype || previous->shape != box.shape);
    if (holders.differ || other_form) numbers.insert(box.number);
    previous = &box;
  }
  return numbers;
}

layout::Shape with_first(int64_t first, layout::Shape rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

}  // namespace

BufferStacks stack_differing_buffers(std::vector<Leaf>& leaves, std::vector<std::string>& names,
                                     Channel& channel) {
  const std::map<BufferBox, const std::byte*> own = own_buffer_boxes(leaves);
  BufferSurvey survey;
  for (const auto& [box, data] : own) {
    const int64_t bytes = channel.size() > 1 ? layout::numel(box.sizes) * dtype_size(box.dtype) : 0;
    survey[box] = {.checksum = checksum(data, bytes), .ranks = {{channel.rank(), 1}}};
  }
  const std::string all = channel.combine("save", encode_survey(survey), merge_surveys);
  survey.clear();
  add_to_survey(survey, all);

  const std::set<int64_t> differing = differing_buffers(survey);
  for (Leaf& leaf : leaves) {
    if (!leaf.tensor->may_differ) continue;
    leaf.sameness = differing.contains(leaf.number) ? Sameness::kDifferent : Sameness::kEqual;
  }
  BufferStacks stacks;
  if (differing.empty()) return stacks;
  std::unordered_set<std::string> taken(names.begin(), names.end());
  for (const auto& [box, holders] : survey) {
    if (!differing.contains(box.number)) continue;
    const format::RankCopies& copies = stacks.copies.emplace_back(
        format::RankCopies{box.number, std::ssize(names), box.shape, box.offsets, holders.ranks});
    std::string name = concat(names[box.number], "#from_rank", holders.ranks.front().offset);
    while (!taken.insert(name).second) name += '#';
    names.push_back(std::move(name));
    if (const std::optional<int64_t> row = copies.row_of(channel.rank())) {
      const layout::Box place{with_first(*row, layout::Shape(box.sizes.size(), 0)),
                              with_first(1, box.sizes)};
      stacks.rows.push_back(
          {box.dtype, with_first(copies.rows(), box.sizes), {{place, own.at(box)}}});
      leaves.push_back({copies.stack, &stacks.rows.back()});
    }
  }
  return stacks;
}

}  // namespace shardkit::store
