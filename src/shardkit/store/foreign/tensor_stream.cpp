#include "shardkit/store/foreign/tensor_stream.h"

#include <utility>
#include <vector>

#include "shardkit/base/interrupt.h"
#include "shardkit/format/torch_archive.h"

namespace shardkit::store::foreign {

TensorStream::TensorStream(Source& source, Progress progress)
    : source_(source), progress_(std::move(progress)), total_(source.bytes()) {}

void TensorStream::copy(size_t tensor, const layout::Box& box,
                        const format::ZipWriter::Sink& sink) {
  constexpr int64_t kSlabBytes = int64_t{16} << 20;
  const int64_t element_size = dtype_size(source_.tensors()[tensor].dtype);
  for (const layout::Box& slab : layout::split_into_slabs(box, kSlabBytes / element_size)) {
    check_interrupt();
    const int64_t bytes = slab.numel() * element_size;
    if (bytes > std::ssize(buffer_)) buffer_.assign(bytes, '\0');
    const ReadRequest request{tensor, slab, reinterpret_cast<std::byte*>(buffer_.data())};
    source_.read({&request, 1});
    sink(std::string_view(buffer_).substr(0, bytes));
    done_ += bytes;
    if (progress_) progress_(done_, total_);
  }
}

void TensorStream::archive(const format::Value& value, const std::string& path,
                           const format::ZipWriter::Sink& sink,
                           format::PickleWriter::Objects objects) {
  std::vector<size_t> stored;
  format::PickleWriter pickle(objects);
  const auto leaf = [&](size_t index) {
    const TensorInfo& tensor = source_.tensors()[index];
    pickle.tensor(tensor.dtype, tensor.shape, stored.size());
    stored.push_back(index);
  };
  format::TorchArchiveWriter out(sink, pickle.value(value, leaf, path).finish());
  for (const size_t index : stored) {
    const TensorInfo& tensor = source_.tensors()[index];
    out.begin_storage(tensor.bytes());
    copy(index, layout::Box::whole(tensor.shape),
         [&](std::string_view bytes) { out.append(bytes); });
  }
  out.finish();
}

void TensorStream::archive(size_t tensor, const layout::Box& box,
                           const format::ZipWriter::Sink& sink) {
  const DType dtype = source_.tensors()[tensor].dtype;
  format::TorchArchiveWriter out(sink, format::PickleWriter().tensor(dtype, box.sizes, 0).finish());
  out.begin_storage(box.numel() * dtype_size(dtype));
  copy(tensor, box, [&](std::string_view bytes) { out.append(bytes); });
  out.finish();
}

}  // namespace shardkit::store::foreign
