#include "shardkit/store/foreign/staged_files.h"
#include "shardkit/store/foreign/tensor_stream.h"
#include "shardkit/store/foreign/writers.h"

namespace shardkit::store::foreign {

void write_torch_save(const std::string& path, Source& source, const CopyOptions& options) {
  StagedFiles out(io::parent_path(path), *options.files);
  out.begin(path.substr(path.rfind('/') + 1));
  TensorStream(source, options.progress).archive(source.tree(), "", [&](std::string_view bytes) {
    out.append(bytes);
  });
  out.commit();
}

}  // namespace shardkit::store::foreign
