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

}  // namespace shardkit::store
