#include <algorithm>
#include <iomanip>

#include "shardkit/base/checked.h"
#include "shardkit/format/hugging_face.h"
#include "shardkit/format/safetensors.h"
#include "shardkit/store/entries.h"
#include "shardkit/store/foreign/staged_files.h"
#include "shardkit/store/foreign/tensor_stream.h"
#include "shardkit/store/foreign/writers.h"

namespace shardkit::store::foreign {
namespace {

/// The tensors of each file, in order. A tensor that is larger than the limit gets a file to
/// itself.
std::vector<std::vector<size_t>> deal_into_files(const Source& source, int64_t max_bytes) {
  std::vector<std::vector<size_t>> files(1);
  int64_t size = 0;
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const TensorInfo& tensor = source.tensors()[i];
    const int64_t bytes = checked_add(
        tensor.bytes(), format::max_safetensors_entry_bytes(tensor.name, tensor.shape.size()));
    if (!files.back().empty() && bytes > max_bytes - size) {
      files.emplace_back();
      size = 0;
    }
    files.back().push_back(i);
    size = checked_add(size, bytes);
  }
  return files;
}

void write_safetensors_file(StagedFiles& out, TensorStream& stream, std::vector<size_t> members) {
  const std::vector<TensorInfo>& tensors = stream.source().tensors();
  // The format allows no padding; with the widest elements first, every tensor is aligned anyway.
  std::ranges::stable_sort(members, std::greater(),
                           [&](size_t i) { return dtype_size(tensors[i].dtype); });
  format::SafetensorsHeader header{.metadata = {{"format", "pt"}}};
  for (const size_t i : members)
    header.entries.push_back({tensors[i].name, tensors[i].dtype, tensors[i].shape});
  out.append(format::encode_safetensors_header(header));
  for (const size_t i : members) {
    stream.copy(i, layout::Box::whole(tensors[i].shape),
                [&](std::string_view bytes) { out.append(bytes); });
  }
}

std::string five_digits(size_t number) {
  return concat(std::setfill('0'), std::setw(5), number);
}

}  // namespace

std::vector<std::string> write_safetensors(const std::string& path, Source& source,
                                           const CopyOptions& options) {
  if (source.tensors().empty())
    fail("there are no tensors to write, and safetensors holds nothing else");
  for (const TensorInfo& tensor : source.tensors()) {
    if (facts_of(tensor.dtype).safetensors_name.empty()) {
      fail(quote(tensor.name), " is ", dtype_name(tensor.dtype),
           ", which safetensors cannot hold; exclude it, or choose another format");
    }
  }
  const bool one_file = path.ends_with(".safetensors");
  const auto files = deal_into_files(source, one_file ? INT64_MAX : options.max_file_bytes);
  StagedFiles out(one_file ? io::parent_path(path) : path, *options.files);
  TensorStream stream(source, options.progress);
  if (files.size() == 1) {
    out.begin(one_file ? path.substr(path.rfind('/') + 1) : "model.safetensors");
    write_safetensors_file(out, stream, files.front());
  } else {
    format::WeightMap index;
    int64_t total = 0;
    for (size_t f = 0; f < files.size(); ++f) {
      const std::string name =
          concat("model-", five_digits(f + 1), "-of-", five_digits(files.size()), ".safetensors");
      out.begin(name);
      write_safetensors_file(out, stream, files[f]);
      for (const size_t i : files[f]) {
        index[source.tensors()[i].name] = name;
        total += source.tensors()[i].bytes();
      }
    }
    out.begin("model.safetensors.index.json");
    out.append(format::encode_weight_index(index, total));
  }
  out.commit();

  std::vector<std::string> left_out;
  for (const Entry& entry : list_entries(source.tree())) {
    if (!entry.value->is(format::Value::Kind::kTensor)) left_out.push_back(entry.key);
  }
  return left_out;
}

}  // namespace shardkit::store::foreign
