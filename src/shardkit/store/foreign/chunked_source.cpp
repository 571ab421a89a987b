#include "shardkit/store/foreign/chunked_source.h"

#include <algorithm>
#include <map>
#include <utility>

#include "shardkit/base/checked.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/format/torch_legacy.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/unreadable.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store::foreign {
namespace {

Storage storage_in_archive(const format::TorchArchive::Storage& storage, size_t file,
                           int64_t base) {
  return {file, base + storage.offset, storage.bytes, storage.crc};
}

View view_in_archive(const format::TorchArchive& archive, size_t index, size_t file, int64_t base) {
  const format::TorchTensor& tensor = archive.tensors[index];
  return {.storage = storage_in_archive(archive.storages.at(tensor.storage), file, base),
          .first = tensor.offset,
          .strides = tensor.strides};
}

std::vector<layout::Box> boxes_of_chunks(const std::vector<Chunk>& chunks) {
  std::vector<layout::Box> boxes;
  boxes.reserve(chunks.size());
  for (const Chunk& chunk : chunks) boxes.push_back(chunk.box);
  return boxes;
}

/// What a read of `wanted` touches. A checksum covers the whole storage.
io::ByteRange range_of(const Chunk& chunk, const layout::Box& wanted, int64_t element_size) {
  const View& view = chunk.view;
  if (chunk.archived || view.storage.crc) return {view.storage.offset, view.storage.bytes};
  const layout::Box shared = layout::intersect(chunk.box, wanted).value_or(chunk.box);
  int64_t first = view.first;
  int64_t count = 1;
  for (size_t d = 0; d < shared.sizes.size(); ++d) {
    first += (shared.offsets[d] - chunk.box.offsets[d]) * view.strides[d];
    count += (shared.sizes[d] - 1) * view.strides[d];
  }
  return {view.storage.offset + (first * element_size), count * element_size};
}

class ChunkedSource final : public Source {
 public:
  ChunkedSource(Contents contents, Catalog catalog)
      : Source(std::move(contents)),
        file_system_(catalog.file_system),
        files_(std::move(catalog.files)),
        chunks_(std::move(catalog.chunks)),
        other_storages_(std::move(catalog.storages)),
        has_checksums_(catalog.has_checksums) {}

  [[nodiscard]] std::vector<layout::Box> stored_boxes(size_t tensor) const override {
    return boxes_of_chunks(chunks_.at(tensor));
  }

  [[nodiscard]] bool has_checksums() const override { return has_checksums_; }

  /// By storages and not by elements: a storage may be shared, or be larger than its views.
  void verify(const VerifyOptions& options) override {
    std::vector<ReadRequest> requests;
    int64_t total = 0;
    for (size_t i = options.part; i < tensors().size(); i += options.parts) {
      requests.push_back({.tensor = i, .box = layout::Box::whole(tensors()[i].shape)});
      total = checked_add(total, tensors()[i].bytes());
    }
    check(requests);
    int64_t done = 0;
    for_each_chunk(requests, [&](const ReadRequest& request, Chunk& chunk) {
      const int64_t bytes = chunk.box.numel() * dtype_size(tensors()[request.tensor].dtype);
      reader_.verify(files_.open(chunk.view.storage.file), chunk.view.storage, [&](double share) {
        const auto part = static_cast<int64_t>(share * static_cast<double>(bytes));
        if (options.progress) options.progress(done + std::min(part, bytes), total);
      });
      done += bytes;
    });
    if (options.part == 0) verify_the_rest();
    if (options.progress) options.progress(total, total);
  }

 private:
  void verify_the_rest() {
    for (const Storage& storage : other_storages_) {
      const auto subject = [&] {
        return concat("the storage at byte ", storage.offset, " of ",
                      quote(files_.path(storage.file)));
      };
      blaming(subject, [&] { reader_.verify(files_.open(storage.file), storage, {}); });
    }
    for (const std::string& companion : companions()) {
      open_torch_save(companion, {companion}, {}, *file_system_)->verify({});
    }
  }

  void prefetch_boxes(std::span<const ReadRequest> requests) override {
    std::map<size_t, std::vector<io::ByteRange>> ranges;
    for_each_chunk(requests, [&](const ReadRequest& request, Chunk& chunk) {
      ranges[chunk.view.storage.file].push_back(
          range_of(chunk, request.box, dtype_size(tensors()[request.tensor].dtype)));
    });
    for (const auto& [file, of_file] : ranges) files_.open(file).prefetch(of_file);
  }

  void check_files(std::span<const ReadRequest> requests) override {
    for_each_chunk(requests, [&](const ReadRequest& request, Chunk& chunk) {
      files_.open(chunk.view.storage.file);
      unpack(request.tensor, chunk);
    });
  }

  void read_boxes(std::span<const ReadRequest> requests) override {
    for_each_chunk(requests, [&](const ReadRequest& request, Chunk& chunk) {
      check_interrupt();
      reader_.read(files_.open(chunk.view.storage.file), chunk.view,
                   dtype_size(tensors()[request.tensor].dtype), chunk.box, request.box,
                   request.target);
    });
  }

  void verify_boxes(std::span<const ReadRequest> requests) override {
    for_each_chunk(requests, [&](const ReadRequest& /*request*/, Chunk& chunk) {
      const Storage& storage = chunk.view.storage;
      if (storage.crc) reader_.verify(files_.open(storage.file), storage, {});
    });
  }

  template <typename Visit>
  void for_each_chunk(std::span<const ReadRequest> requests, const Visit& visit) {
    for (const ReadRequest& request : requests) {
      for (Chunk& chunk : chunks_[request.tensor]) {
        if (!layout::intersect(chunk.box, request.box)) continue;
        const auto subject = [&] {
          return concat(quote(tensors()[request.tensor].name), " in ",
                        quote(files_.path(chunk.view.storage.file)));
        };
        blaming(subject, [&] { visit(request, chunk); });
      }
    }
  }

  void unpack(size_t tensor, Chunk& chunk) {
    if (!chunk.archived) return;
    const Storage item = chunk.view.storage;
    format::ExpansionBudget budget;
    const auto archive =
        format::TorchArchive::parse(files_.reader(item.file, item.offset), item.bytes, budget);
    format::refuse_unreadable(archive.tree);
    if (!archive.tree.is(format::Value::Kind::kTensor)) {
      fail("expected a tensor but found ", to_string(archive.tree, 200));
    }
    const format::TorchTensor& found = archive.tensors.front();
    const DType dtype = tensors()[tensor].dtype;
    if (found.dtype != dtype || found.shape != chunk.box.sizes) {
      fail("expected a chunk of ", dtype_name(dtype), " ", layout::to_string(chunk.box.sizes),
           " but found ", dtype_name(found.dtype), " ", layout::to_string(found.shape));
    }
    chunk.view = view_in_archive(archive, 0, item.file, item.offset);
    chunk.archived = false;
    has_checksums_ = has_checksums_ && archive.has_checksums;
  }

  io::FileSystem* file_system_;
  DataFiles files_;
  std::vector<std::vector<Chunk>> chunks_;
  std::set<Storage> other_storages_;  ///< Those that no tensor in the tree uses.
  bool has_checksums_;
  ViewReader reader_;
};

}  // namespace

format::Value Catalog::add_tensor(DType dtype, layout::Shape shape,
                                  std::vector<Chunk> tensor_chunks) {
  std::erase_if(tensor_chunks, [](const Chunk& chunk) { return chunk.box.empty(); });
  tensors.push_back({.dtype = dtype, .shape = std::move(shape)});
  chunks.push_back(std::move(tensor_chunks));
  return format::Value::tensor(tensors.size() - 1);
}

format::Value Catalog::add_archive(size_t file, int64_t offset, int64_t length) {
  const format::ReadRange read = files.reader(file, offset);
  const std::string head = read(0, std::min(length, format::kLegacyTorchHeadBytes));
  auto archive = format::is_legacy_torch_save(head)
                     ? format::parse_legacy_torch_save(read, length, budget)
                     : format::TorchArchive::parse(read, length, budget);
  has_checksums = has_checksums && archive.has_checksums;
  for (const auto& [name, storage] : archive.storages) {
    storages.insert(storage_in_archive(storage, file, offset));
  }
  format::map_tensors(archive.tree, [&](size_t index) { return tensors.size() + index; });
  for (size_t i = 0; i < archive.tensors.size(); ++i) {
    const format::TorchTensor& tensor = archive.tensors[i];
    add_tensor(tensor.dtype, tensor.shape,
               {{layout::Box::whole(tensor.shape), view_in_archive(archive, i, file, offset)}});
  }
  return std::move(archive.tree);
}

std::unique_ptr<Source> Catalog::finish(std::string format_name, const std::string& path,
                                        format::Value tree) && {
  in_file(path, [&] { format::check_tree(tree, tensors.size()); });
  Source::Contents contents{.format = std::move(format_name),
                            .path = path,
                            .companions = companions,
                            .shapes_are_inferred = shapes_are_inferred,
                            .doubt = doubt};
  std::vector<std::string> names = format::name_tensors(tree);
  std::vector<std::vector<Chunk>> ordered;
  for (const size_t before : format::renumber_tensors(tree)) {
    TensorInfo& tensor = contents.tensors.emplace_back(std::move(tensors[before]));
    tensor.name = std::move(names[ordered.size()]);
    ordered.push_back(std::move(chunks[before]));
    for (const Chunk& chunk : ordered.back()) storages.erase(chunk.view.storage);
    blaming([&] { return concat(quote(tensor.name), " in ", quote(path)); },
            [&] {
              static_cast<void>(tensor.bytes());  // It throws if the size overflows.
              layout::check_cover(tensor.shape, boxes_of_chunks(ordered.back()));
            });
  }
  contents.tree = std::move(tree);
  chunks = std::move(ordered);
  return std::make_unique<ChunkedSource>(std::move(contents), std::move(*this));
}

}  // namespace shardkit::store::foreign
