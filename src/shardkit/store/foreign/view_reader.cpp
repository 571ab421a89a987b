#include "shardkit/store/foreign/view_reader.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "shardkit/base/interrupt.h"
#include "shardkit/format/zip.h"

namespace shardkit::store::foreign {
namespace {

/// Small enough to be in the processor's cache still when it is checked or rearranged.
constexpr int64_t kViewPieceBytes = int64_t{512} << 10;
/// Reading this much that we do not need costs about as much as one more system call.
constexpr int64_t kWorthASystemCall = 4096;

template <typename Axis>
void gather_runs(const std::byte* from, std::byte* to, int64_t run, std::span<const Axis> axes) {
  const Axis& axis = axes.back();
  const auto each = [&](const auto& copy) {
    for (int64_t i = 0; i < axis.size; ++i) {
      copy(from + i * axis.from_stride, to + i * axis.to_stride);
    }
  };
  if (axes.size() > 1) {
    each([&](const std::byte* a, std::byte* b) {
      gather_runs(a, b, run, axes.first(axes.size() - 1));
    });
  } else if (run == 4) {  // With a constant size, a copy is one instruction and not a call.
    each([](const std::byte* a, std::byte* b) { std::memcpy(b, a, 4); });
  } else if (run == 2) {
    each([](const std::byte* a, std::byte* b) { std::memcpy(b, a, 2); });
  } else {
    each([&](const std::byte* a, std::byte* b) { std::memcpy(b, a, run); });
  }
}

}  // namespace

void ViewReader::read(const io::ReadableFile& file, const View& view, int64_t element_size,
                      const layout::Box& stored, const layout::Box& wanted, std::byte* target) {
  const std::optional<layout::Box> region = layout::intersect(stored, wanted);
  if (!region) return;
  const layout::Shape to_strides = layout::row_major_strides(wanted.sizes);
  Block block{
      .from = view.storage.offset + view.first * element_size, .to = target, .run = element_size};
  for (size_t d = region->sizes.size(); d-- > 0;) {
    block.from += (region->offsets[d] - stored.offsets[d]) * view.strides[d] * element_size;
    block.to += (region->offsets[d] - wanted.offsets[d]) * to_strides[d] * element_size;
    if (region->sizes[d] == 1) continue;  // Its stride may be anything.
    const Block::Axis axis{region->sizes[d], view.strides[d] * element_size,
                           to_strides[d] * element_size};
    if (block.axes.empty() && axis.from_stride == block.run && axis.to_stride == block.run) {
      block.run *= axis.size;
    } else {
      block.axes.push_back(axis);
    }
  }
  if (view.storage.crc && !verified_.contains(view.storage)) {
    const bool in_passing = block.axes.empty();
    scan(file, view.storage, in_passing ? &block : nullptr, {});
    if (in_passing) return;
  }
  copy(file, block);
}

void ViewReader::verify(const io::ReadableFile& file, const Storage& storage,
                        const std::function<void(double)>& progress) {
  if (!verified_.contains(storage)) scan(file, storage, nullptr, progress);
}

/// Reads the stretch of the file that the block spans, if that is small and mostly wanted.
/// Otherwise halves the block along its widest stride, which is what makes the gaps.
void ViewReader::copy(const io::ReadableFile& file, Block& block) {
  int64_t span = block.run;
  int64_t wanted = block.run;
  Block::Axis* widest = nullptr;
  for (Block::Axis& axis : block.axes) {
    if (axis.size == 1) continue;
    span += (axis.size - 1) * axis.from_stride;
    wanted *= axis.size;
    if (widest == nullptr || axis.from_stride > widest->from_stride) widest = &axis;
  }
  if (widest == nullptr) return file.read(block.from, io::MutableBytes(block.to, block.run));
  const int64_t gaps = span - wanted;
  if (span <= kViewPieceBytes && gaps <= wanted / 8 + widest->size * kWorthASystemCall) {
    file.read(block.from, io::MutableBytes(scratch(span), span));
    return gather_runs<Block::Axis>(scratch_.data(), block.to, block.run, block.axes);
  }
  const int64_t size = widest->size;
  const int64_t half = size / 2;
  widest->size = half;
  copy(file, block);
  widest->size = size - half;
  block.from += half * widest->from_stride;
  block.to += half * widest->to_stride;
  copy(file, block);
  block.from -= half * widest->from_stride;
  block.to -= half * widest->to_stride;
  widest->size = size;
}

/// Passes over a whole storage. The one run that `keep` describes goes straight to its target.
void ViewReader::scan(const io::ReadableFile& file, const Storage& storage, const Block* keep,
                      const std::function<void(double)>& progress) {
  const int64_t end = storage.offset + storage.bytes;
  const int64_t keep_begin = keep != nullptr ? keep->from : end;
  const int64_t keep_end = keep != nullptr ? keep->from + keep->run : end;
  uint32_t crc = 0;
  for (int64_t at = storage.offset; at < end;) {
    check_interrupt();
    const bool kept = at >= keep_begin && at < keep_end;
    const int64_t stop = at < keep_begin ? keep_begin : (kept ? keep_end : end);
    const int64_t size = std::min(kViewPieceBytes, stop - at);
    std::byte* piece = kept ? keep->to + (at - keep_begin) : scratch(size);
    file.read(at, io::MutableBytes(piece, size));
    if (storage.crc) {
      crc = format::zip_crc({reinterpret_cast<const char*>(piece), static_cast<size_t>(size)}, crc);
    }
    at += size;
    if (progress)
      progress(static_cast<double>(at - storage.offset) / static_cast<double>(storage.bytes));
  }
  if (storage.crc) format::check_zip_crc("its data", *storage.crc, crc);
  verified_.insert(storage);
}

std::byte* ViewReader::scratch(int64_t size) {
  if (size > std::ssize(scratch_)) scratch_.resize(size);
  return scratch_.data();
}

}  // namespace shardkit::store::foreign
