#include "shardkit/io/object_reader.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/base/interrupt.h"

namespace shardkit::io {
namespace {

/// Fetching so much that is not needed costs less than a request of its own.
constexpr int64_t kGapBytes = int64_t{128} << 10;
constexpr int64_t kRequestBytes = int64_t{8} << 20;
constexpr int64_t kMaxRequestsForARange = 16;
constexpr int64_t kMaxAheadBytes = int64_t{64} << 20;
/// Parsers of archives look at the end of one first.
constexpr int64_t kBehindBytes = int64_t{1} << 20;
constexpr size_t kMaxRuns = 4;

/// What the runs of all objects hold. A reader may have many files open.
std::atomic<int64_t> bytes_in_runs = 0;
constexpr int64_t kBudgetBytes = int64_t{256} << 20;

std::shared_ptr<std::byte> map_memory(int64_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail_errno(concat("cannot get ", size, " bytes of memory to fetch to"));
  madvise(memory, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [size](std::byte* bytes) { munmap(bytes, size); }};
}

std::shared_ptr<std::byte> counted_memory(int64_t size) {
  bytes_in_runs += size;
  return {new std::byte[size], [size](const std::byte* bytes) {
            delete[] bytes;
            bytes_in_runs -= size;
          }};
}

class ReadableObject final : public ReadableFile {
 public:
  explicit ReadableObject(std::shared_ptr<ObjectReader> reader) : reader_(std::move(reader)) {}

  [[nodiscard]] int64_t size() const override { return reader_->size(); }

  void read_scattered(int64_t offset, std::span<const MutableBytes> buffers) const override {
    for (const MutableBytes& buffer : buffers) {
      reader_->visit({offset, std::ssize(buffer)}, [to = buffer.data()](Bytes part) mutable {
        to = std::copy_n(part.data(), part.size(), to);
      });
      offset += std::ssize(buffer);
    }
  }

  void inspect(int64_t offset, int64_t length,
               const std::function<void(Bytes)>& look) const override {
    std::vector<std::byte> joined;
    reader_->visit({offset, length}, [&](Bytes part) {
      if (std::ssize(part) == length) return look(part);
      joined.reserve(length);
      joined.insert(joined.end(), part.begin(), part.end());
    });
    if (!joined.empty()) look(joined);
  }

  void prefetch(const std::vector<ByteRange>& ranges) const override { reader_->keep(ranges); }

 private:
  std::shared_ptr<ObjectReader> reader_;
};

}  // namespace

std::unique_ptr<ReadableFile> as_file(std::shared_ptr<ObjectReader> reader) {
  return std::make_unique<ReadableObject>(std::move(reader));
}

bool ObjectReader::keeps_any() const {
  const std::scoped_lock lock(mutex_);
  return !kept_.empty();
}

std::vector<ObjectReader::Extent> ObjectReader::fetch(ByteRange range,
                                                      const std::shared_ptr<std::byte>& memory) {
  std::vector<Extent> extents;
  const int64_t most = std::max(kRequestBytes, range.size / kMaxRequestsForARange);
  for (int64_t done = 0; done < range.size; done += most) {
    const ByteRange part{range.offset + done, std::min(most, range.size - done)};
    const MutableBytes target(memory.get() + done, part.size);
    extents.push_back({part, {memory, target.data()}, start_read_(part.offset, target)});
  }
  return extents;
}

void ObjectReader::keep(std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  std::vector<ByteRange> joined;
  for (ByteRange range : ranges) {
    range.size = std::min(range.size, size() - range.offset);
    if (range.size <= 0) continue;
    if (joined.empty() || range.offset > joined.back().end() + kGapBytes) joined.push_back(range);
    joined.back().size = std::max(joined.back().end(), range.end()) - joined.back().offset;
  }

  const std::scoped_lock lock(mutex_);
  std::vector<ByteRange> lacking;
  int64_t total = 0;
  for (const ByteRange& range : joined) {
    auto next = kept_.upper_bound(range.offset);
    for (int64_t at = range.offset; at < range.end(); at = next++->first) {
      const bool last = next == kept_.end();
      const int64_t stop = last ? range.end() : std::min(range.end(), next->second.range.offset);
      if (stop > at) total += lacking.emplace_back(ByteRange{at, stop - at}).size;
      if (last) break;
    }
  }
  if (total == 0) return;
  std::shared_ptr<std::byte> memory = map_memory(total);
  for (const ByteRange& range : lacking) {
    for (Extent& extent : fetch(range, memory))
      kept_.emplace(extent.range.end(), std::move(extent));
    memory = {memory, memory.get() + range.size};
  }
}

ObjectReader::Extent* ObjectReader::find_kept(int64_t offset) {
  const auto found = kept_.upper_bound(offset);
  return found != kept_.end() && found->second.range.offset <= offset ? &found->second : nullptr;
}

ObjectReader::Extent& ObjectReader::read_ahead(ByteRange range) {
  const auto found = std::ranges::find_if(runs_, [&](const Run& run) {
    return !run.extents.empty() && range.offset >= run.extents.front().range.offset &&
           range.offset <= run.requested + kGapBytes;
  });
  if (found != runs_.end()) {
    runs_.splice(runs_.begin(), runs_, found);
  } else {
    runs_.resize(std::min(runs_.size(), kMaxRuns - 1));
    runs_.push_front({range.offset, range.offset});
  }
  Run& run = runs_.front();
  while (run.extents.size() > 1 && run.extents.front().range.end() + kBehindBytes < range.offset)
    run.extents.pop_front();

  const int64_t most = bytes_in_runs < kBudgetBytes ? kMaxAheadBytes : kGapBytes;
  const int64_t ahead = std::clamp(range.offset - run.begin, kGapBytes, most);
  const int64_t goal = std::min(range.end() + ahead, size());
  if (run.requested < range.end() || goal - run.requested >= std::min(kRequestBytes, ahead / 2)) {
    const ByteRange more{run.requested, goal - run.requested};
    std::ranges::move(fetch(more, counted_memory(more.size)), std::back_inserter(run.extents));
    run.requested = goal;
  }
  return *std::ranges::find_if(
      run.extents, [&](const Extent& extent) { return extent.range.end() > range.offset; });
}

void ObjectReader::visit(ByteRange range, const std::function<void(Bytes)>& look) {
  if (range.offset < 0 || range.size > size() - range.offset) {
    fail("cannot read ", range.size, " bytes at offset ", range.offset, " of ", quote(name_),
         ", which has ", size());
  }
  WhileWaiting::call();
  const std::scoped_lock lock(mutex_);
  Bytes part;
  while (range.size > 0) {
    Extent* kept = find_kept(range.offset);
    // Only what is kept is sure to stay while the next extent is found.
    if (kept == nullptr && !part.empty()) look(std::exchange(part, {}));
    Extent& extent = kept != nullptr ? *kept : read_ahead(range);
    if (extent.transfer) extent.transfer->wait();
    extent.transfer.reset();
    const int64_t length = std::min(range.size, extent.range.end() - range.offset);
    const std::byte* start = extent.memory.get() + (range.offset - extent.range.offset);
    if (!part.empty() && start != std::to_address(part.end())) look(std::exchange(part, {}));
    part = {start - part.size(), part.size() + length};
    range = {range.offset + length, range.size - length};
  }
  if (!part.empty()) look(part);
}

}  // namespace shardkit::io
