#include "shardkit/store/convert.h"

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/elements.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/unreadable.h"
#include "shardkit/store/entries.h"
#include "shardkit/store/foreign/readers.h"
#include "shardkit/store/foreign/writers.h"
#include "shardkit/store/save.h"

namespace shardkit::store {
namespace {

constexpr std::array<std::string_view, 4> kFormatNames{"shardkit", "dcp", "safetensors", "torch"};

/// Part of another source, with its floating-point tensors in another dtype.
class ConvertedSource final : public Source {
 public:
  /// `origins` gives the number in `original` of each tensor in `contents`.
  ConvertedSource(Source& original, Contents contents, std::vector<size_t> origins)
      : Source(std::move(contents)), original_(original), origins_(std::move(origins)) {}

  [[nodiscard]] std::vector<layout::Box> stored_boxes(size_t tensor) const override {
    return original_.stored_boxes(origins_[tensor]);
  }

  void verify(const VerifyOptions& options) override { original_.verify(options); }

  [[nodiscard]] const std::set<std::string>& overflowed() const { return overflowed_; }

 private:
  void check_files(std::span<const ReadRequest> requests) override {
    std::vector<ReadRequest> translated(requests.begin(), requests.end());
    for (ReadRequest& request : translated) request.tensor = origins_[request.tensor];
    original_.check(translated);
  }

  void read_boxes(std::span<const ReadRequest> requests) override {
    for (const ReadRequest& request : requests) {
      const TensorInfo& tensor = tensors()[request.tensor];
      ReadRequest translated{origins_[request.tensor], request.box, request.target};
      const DType stored = original_.tensors()[translated.tensor].dtype;
      const int64_t count = request.box.numel();
      if (stored != tensor.dtype) {
        uncast_.resize(std::max<size_t>(uncast_.size(), count * dtype_size(stored)));
        translated.target = uncast_.data();
      }
      original_.read({&translated, 1});
      if (stored != tensor.dtype &&
          format::cast_elements(stored, uncast_.data(), tensor.dtype, request.target, count) > 0) {
        overflowed_.insert(tensor.name);
      }
    }
  }

  Source& original_;
  std::vector<size_t> origins_;
  std::vector<std::byte> uncast_;
  std::set<std::string> overflowed_;
};

ConvertedSource apply_options(Source& source, const ConvertOptions& options) {
  Selected selected = select(source.tree(), options.selection);
  if (!selected.unmatched.empty()) {
    fail(quote(*selected.unmatched.begin()), " matches no key in ", quote(source.path()),
         "; `shardkit inspect` lists them");
  }
  if (list_entries(selected.tree).empty() && !list_entries(source.tree()).empty()) {
    fail("the selection leaves nothing of ", quote(source.path()));
  }
  in_file(source.path(), [&] { format::refuse_unreadable(selected.tree); });

  Source::Contents contents{.format = source.format_name(),
                            .path = source.path(),
                            .tree = std::move(selected.tree),
                            .world_size = source.world_size(),
                            .metrics = source.metrics()};
  std::vector<size_t> origins = format::renumber_tensors(contents.tree);
  for (std::string& name : format::name_tensors(contents.tree)) {
    TensorInfo tensor = source.tensors()[origins[contents.tensors.size()]];
    tensor.name = std::move(name);
    if (options.dtype && is_floating(tensor.dtype) &&
        format::numbers_per_element(tensor.dtype) == 1) {
      tensor.dtype = *options.dtype;
    }
    contents.tensors.push_back(std::move(tensor));
  }
  return {source, std::move(contents), std::move(origins)};
}

Format implied_format(std::string_view path) {
  constexpr auto kTorchEndings = std::to_array<std::string_view>({".pt", ".pth", ".bin"});
  // Whoever writes one of these expects something other than a folder of our own.
  constexpr auto kOtherEndings = std::to_array<std::string_view>(
      {".safetensors", ".ckpt", ".tar", ".zip", ".gz", ".pkl", ".pickle", ".dcp", ".distcp",
       ".gguf", ".onnx", ".h5", ".npy", ".npz", ".msgpack"});
  const auto ends_it = [&](std::string_view ending) { return path.ends_with(ending); };
  if (ends_it(".safetensors")) return Format::kSafetensors;
  if (std::ranges::any_of(kTorchEndings, ends_it)) return Format::kTorch;
  const std::string_view given = path;
  while (path.ends_with('/')) path.remove_suffix(1);
  if (std::ranges::any_of(kTorchEndings, ends_it) || std::ranges::any_of(kOtherEndings, ends_it)) {
    fail("the ending of ", quote(given),
         " leaves the format in doubt; name one (--format): shardkit, dcp, safetensors or torch");
  }
  return Format::kShardkit;
}

void check_convert_options(const std::string& destination, Format format,
                           const ConvertOptions& options) {
  if (destination.empty()) fail("the destination is empty");
  if (options.dtype && !format::is_cast_target(*options.dtype)) {
    fail("cannot convert to ", dtype_name(*options.dtype),
         "; choose float16, bfloat16, float32 or float64");
  }
  const bool one_file = format == Format::kTorch ||
                        (format == Format::kSafetensors && destination.ends_with(".safetensors"));
  if (options.max_file_bytes && one_file) {
    fail(quote(destination),
         " is one file, so a maximum file size cannot apply; write to a folder");
  }
  if (options.max_file_bytes && *options.max_file_bytes <= 0) {
    fail("the maximum file size must be positive, but is ", *options.max_file_bytes);
  }
  const std::optional<io::FileStatus> status = options.files->status(destination);
  if (one_file && (destination.ends_with('/') || (status && status->is_folder))) {
    fail(quote(destination), " names a folder, but this format is one file");
  }
  if (status && !status->is_folder) {
    fail(quote(destination), " exists; remove it, or choose another destination");
  }
  for (const std::string& name :
       status ? options.files->list(destination) : std::vector<std::string>()) {
    if (name == "manifest.json" || foreign::marks_a_checkpoint(name)) {
      fail(quote(destination), " already has ", quote(name),
           "; remove that checkpoint, or choose another destination");
    }
  }
}

/// The other formats' writers rename their files only once all the data is written.
void check_destination_has_renames(const std::string& destination, io::FileSystem& files) {
  if (files.object_store(destination) != nullptr) return;
  std::string folder = destination;
  while (folder != "." && !files.status(folder)) folder = io::parent_path(folder);
  if (!files.status(folder).value_or(io::FileStatus{}).is_folder) return;
  const std::string probe = io::join_path(folder, concat(".shardkit-", std::random_device()()));
  if (io::create_by_rename(files, probe + ".first", probe + ".partial"))
    files.remove(probe + ".partial");
}

}  // namespace

std::string_view format_name(Format format) {
  return kFormatNames.at(static_cast<size_t>(format));
}

Format format_from_name(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found == kFormatNames.end()) {
    fail("there is no format ", quote(name), "; choose shardkit, dcp, safetensors or torch");
  }
  return static_cast<Format>(found - kFormatNames.begin());
}

ConvertResult convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options) {
  for (const std::string& path : {source, destination}) {
    if (options.files->object_store(path) == nullptr) io::refuse_url(path);
  }
  ConvertResult result{.format = options.format ? *options.format : implied_format(destination)};
  check_convert_options(destination, result.format, options);
  const std::unique_ptr<Source> original = open(source, *options.files);
  original->require_sure_shapes();
  ConvertedSource converted = apply_options(*original, options);

  converted.check_all();  // A missing file should stop us now, and not after an hour of copying.
  result.bytes = converted.bytes();
  result.tensors = std::ssize(converted.tensors());

  if (result.format != Format::kShardkit)
    check_destination_has_renames(destination, *options.files);
  const CopyOptions copy{.max_file_bytes = options.max_file_bytes.value_or(kDefaultMaxFileBytes),
                         .progress = options.progress,
                         .files = options.files};
  switch (result.format) {
    case Format::kShardkit:
      save_copy(destination, converted, copy);
      break;
    case Format::kDcp:
      result.left_out = foreign::write_dcp(destination, converted, copy);
      break;
    case Format::kSafetensors:
      result.left_out = foreign::write_safetensors(destination, converted, copy);
      break;
    case Format::kTorch:
      foreign::write_torch_save(destination, converted, copy);
      break;
  }
  if (options.selection.include.empty()) {
    const std::vector<std::string>& companions = original->companions();
    result.left_out.insert(result.left_out.end(), companions.begin(), companions.end());
    if (result.format != Format::kShardkit && !original->metrics().empty()) {
      result.left_out.emplace_back("(metrics)");
    }
  }
  result.overflowed.assign(converted.overflowed().begin(), converted.overflowed().end());
  return result;
}

}  // namespace shardkit::store
