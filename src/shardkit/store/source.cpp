#include "shardkit/store/source.h"

#include "shardkit/base/checked.h"
#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"

namespace shardkit::store {

int64_t TensorInfo::bytes() const {
  return checked_mul(layout::numel(shape), dtype_size(dtype));
}

uint64_t Source::identity() const {
  WireWriter out;
  out.put_bytes(format_name()).put(tree().hash());
  for (const TensorInfo& tensor : tensors()) {
    out.put_bytes(tensor.name).put(tensor.dtype);
    for (const int64_t size : tensor.shape) out.put(size);
  }
  return checksum(out.take());
}

std::vector<ReadRequest> Source::in_bounds(std::span<const ReadRequest> requests) const {
  std::vector<ReadRequest> kept;
  kept.reserve(requests.size());
  for (const ReadRequest& request : requests) {
    if (request.tensor >= tensors().size()) {
      fail(quote(path()), " has ", tensors().size(), " tensors and no number ", request.tensor);
    }
    if (request.box.empty()) continue;
    const TensorInfo& tensor = tensors()[request.tensor];
    if (!layout::fits(request.box, tensor.shape)) {
      fail(quote(tensor.name), " is ", layout::to_string(tensor.shape), " in ", quote(path()),
           " and has no part ", layout::to_string(request.box));
    }
    kept.push_back(request);
  }
  return kept;
}

void Source::check(std::span<const ReadRequest> requests) {
  check_files(in_bounds(requests));
}

void Source::read(std::span<const ReadRequest> requests) {
  const std::vector<ReadRequest> kept = in_bounds(requests);
  check_files(kept);
  read_boxes(kept);
}

void Source::verify(const VerifyOptions& options) {
  constexpr int64_t kBufferBytes = int64_t{8} << 20;
  int64_t total = 0;
  for (size_t i = options.part; i < tensors().size(); i += options.parts) {
    total = checked_add(total, tensors()[i].bytes());
  }
  std::vector<std::byte> buffer(std::min(total, kBufferBytes));
  int64_t done = 0;
  for (size_t i = options.part; i < tensors().size(); i += options.parts) {
    const int64_t element_size = dtype_size(tensors()[i].dtype);
    for (const layout::Box& box : stored_boxes(i)) {
      for (const layout::Box& slab : layout::split_into_slabs(box, kBufferBytes / element_size)) {
        const ReadRequest request{i, slab, buffer.data()};
        read({&request, 1});
        done += slab.numel() * element_size;
        if (options.progress) options.progress(done, total);
      }
    }
  }
}

void read(Source& source, std::span<const ReadRequest> requests, Channel& channel) {
  channel.together("load", [&] { source.check(requests); });
  channel.together("load", [&] { source.read(requests); });
}

}  // namespace shardkit::store
