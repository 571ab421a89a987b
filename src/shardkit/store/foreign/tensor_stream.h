#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "shardkit/format/pickle_writer.h"
#include "shardkit/format/zip.h"
#include "shardkit/store/source.h"

namespace shardkit::store::foreign {

/// Passes a source's tensors to a writer through one small buffer, and reports the progress.
class TensorStream {
 public:
  TensorStream(Source& source, Progress progress);

  [[nodiscard]] const Source& source() const { return source_; }

  /// Gives `sink` the box's elements in row-major order, a piece at a time.
  void copy(size_t tensor, const layout::Box& box, const format::ZipWriter::Sink& sink);

  /// Gives `sink` a torch.save archive of `value`, whose key is `path`.
  void archive(const format::Value& value, const std::string& path,
               const format::ZipWriter::Sink& sink,
               format::PickleWriter::Objects objects = format::PickleWriter::Objects::kRefuse);

  /// Gives `sink` a torch.save archive of one box of a tensor.
  void archive(size_t tensor, const layout::Box& box, const format::ZipWriter::Sink& sink);

 private:
  Source& source_;
  Progress progress_;
  std::string buffer_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

}  // namespace shardkit::store::foreign
