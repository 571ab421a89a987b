#include "shardkit/comm/shm_ring.h"

#include <algorithm>
#include <cstring>

#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {
namespace {

/// The lanes that one rank writes, together.
constexpr int64_t kRingBytes = int64_t{16} << 20;
/// Small enough that the reader can begin while the writer is still copying.
constexpr int64_t kPieceBytes = int64_t{256} << 10;

const std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.const_data_ptr());
}

}  // namespace

ShmRing::ShmRing(std::shared_ptr<ShmChannel> channel)
    : channel_(std::move(channel)),
      lane_bytes_(tensor::align(kRingBytes / std::max(channel_->size() - 1, 1))) {
  const int64_t lanes = int64_t{channel_->size()} * channel_->size();
  // A rank's lane to itself is never touched, and so takes no memory.
  memory_ =
      Segment::share(*channel_, "fully_shard", lanes * (sizeof(Counters) + lane_bytes_))->map();
}

ShmRing::Counters& ShmRing::counters(int from, int to) const {
  return reinterpret_cast<Counters*>(memory_.get())[from * channel_->size() + to];
}

std::byte* ShmRing::lane(int from, int to) const {
  const int64_t size = channel_->size();
  return memory_.get() + size * size * sizeof(Counters) + (from * size + to) * lane_bytes_;
}

int64_t ShmRing::room_for(int to) const {
  const Counters& lane = counters(channel_->rank(), to);
  return lane_bytes_ - (lane.written - lane.read);
}

int64_t ShmRing::arrived_from(int from) const {
  return from == channel_->rank() ? INT64_MAX : counters(from, channel_->rank()).written - read_;
}

int64_t ShmRing::arrived_from_all() const {
  int64_t least = INT64_MAX;
  for (int from = 0; from < channel_->size(); ++from) least = std::min(least, arrived_from(from));
  return least;
}

void ShmRing::submit(std::vector<Transfer> transfers) {
  const int me = channel_->rank();
  for (const Transfer& transfer : transfers) {
    if (transfer.rows[me].bytes > 0) unsummed_.push_back(transfer);
    expected_ += tensor::align(transfer.rows[me].bytes);
  }
  std::vector<Cursor> cursors(channel_->size());
  cursors[me].transfer = transfers.size();
  const auto unfinished = [&](int to) { return cursors[to].transfer < transfers.size(); };
  const auto can_move = [&] {
    for (int to = 0; to < channel_->size(); ++to) {
      if (unfinished(to) && room_for(to) > 0) return true;
    }
    return !unsummed_.empty() && arrived_from_all() > 0;
  };

  for (bool writing = true; writing;) {
    writing = false;
    bool moved = false;
    for (int to = 0; to < channel_->size(); ++to) {
      if (unfinished(to)) moved |= write_piece(to, transfers, cursors[to]);
      writing |= unfinished(to);
    }
    // Reading as we write keeps the pieces in cache, and frees a peer whose lane to us is full.
    moved |= sum_piece();
    if (writing && !moved) {
      channel_->wait(can_move, [&](int to) { return unfinished(to) && room_for(to) == 0; });
    }
  }
  // What the peers have yet to write must fit in their lanes. Otherwise one of them would wait for
  // this rank, which may next block in a collective of the user's, waiting for that one.
  sum_until(lane_bytes_);
}

void ShmRing::drain() {
  sum_until(0);
}

void ShmRing::sum_until(int64_t bytes_left) {
  while (true) {
    if (sum_piece()) continue;
    if (expected_ - read_ <= bytes_left) return;
    channel_->wait([&] { return arrived_from_all() > 0; },
                   [&](int from) { return arrived_from(from) == 0; });
  }
}

void ShmRing::forget_targets() {
  for (Transfer& transfer : unsummed_) transfer.source = transfer.target = at::Tensor();
}

bool ShmRing::write_piece(int to, const std::vector<Transfer>& transfers, Cursor& cursor) {
  const Transfer& transfer = transfers[cursor.transfer];
  const Transfer::Row& row = transfer.rows[to];
  Counters& counts = counters(channel_->rank(), to);
  const int64_t at = counts.written % lane_bytes_;
  // Rows are padded in the lane, so every piece starts aligned.
  const int64_t piece = std::min(
      {tensor::align(row.bytes) - cursor.done, room_for(to), lane_bytes_ - at, kPieceBytes});
  if (piece == 0 && row.bytes > 0) return false;

  if (piece > 0) {
    std::byte* slot = lane(channel_->rank(), to) + at;
    const int64_t payload = std::min(piece, row.bytes - cursor.done);
    if (transfer.source.defined()) {
      std::memcpy(slot, bytes_of(transfer.source) + row.offset + cursor.done, payload);
    } else {
      std::memset(slot, 0, payload);
    }
    counts.written += piece;
    channel_->notify();
  }
  cursor.done += piece;
  if (cursor.done >= row.bytes) cursor = {cursor.transfer + 1, 0};
  return true;
}

bool ShmRing::sum_piece() {
  if (unsummed_.empty()) return false;
  const int me = channel_->rank();
  const Transfer& transfer = unsummed_.front();
  const Transfer::Row& row = transfer.rows[me];
  const int64_t at = read_ % lane_bytes_;
  const int64_t piece = std::min(
      {tensor::align(row.bytes) - front_done_, arrived_from_all(), lane_bytes_ - at, kPieceBytes});
  if (piece == 0) return false;

  if (transfer.target.defined()) {
    const auto element = static_cast<int64_t>(c10::elementSize(transfer.dtype));
    // In rank order, so that replicas agree to the bit and a run can be repeated.
    sources_.clear();
    for (int from = 0; from < channel_->size(); ++from) {
      if (from != me) {
        sources_.push_back(lane(from, me) + at);
      } else if (transfer.source.defined()) {
        sources_.push_back(bytes_of(transfer.source) + row.offset + front_done_);
      }
    }
    std::byte* target = static_cast<std::byte*>(transfer.target.mutable_data_ptr()) +
                        front_done_ / element * transfer.target.element_size();
    const int64_t count = std::min(piece, row.bytes - front_done_) / element;
    if (!sources_.empty()) {
      tensor::sum({sources_, transfer.dtype, target, transfer.target.scalar_type(), count,
                   transfer.scale, transfer.accumulate});
    } else if (!transfer.accumulate) {
      std::memset(target, 0, count * transfer.target.element_size());
    }
  }

  read_ += piece;
  for (int from = 0; from < channel_->size(); ++from) counters(from, me).read = read_;
  channel_->notify();
  front_done_ += piece;
  if (front_done_ >= row.bytes) {
    unsummed_.pop_front();
    front_done_ = 0;
  }
  return true;
}

}  // namespace shardkit::comm
