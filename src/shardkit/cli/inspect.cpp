#include <algorithm>

#include "shardkit/base/fail.h"
#include "shardkit/base/progress_bar.h"
#include "shardkit/cli/commands.h"
#include "shardkit/cli/output.h"
#include "shardkit/format/tree.h"

namespace shardkit::cli {
namespace {

struct Sharding {
  int64_t shards = 0;
  std::vector<int64_t> dims;  ///< Those along which some box is smaller than the whole.
};

Sharding sharding_of(const store::Source& source, size_t tensor) {
  std::vector<layout::Box> boxes = source.stored_boxes(tensor);
  std::erase_if(boxes, [](const layout::Box& box) { return box.empty(); });
  const layout::Shape& shape = source.tensors()[tensor].shape;
  Sharding sharding{.shards = std::ssize(boxes)};
  for (int64_t d = 0; d < std::ssize(shape); ++d) {
    if (std::ranges::any_of(boxes,
                            [&](const layout::Box& box) { return box.sizes[d] != shape[d]; })) {
      sharding.dims.push_back(d);
    }
  }
  return sharding;
}

std::string sharding_text(const Sharding& sharding) {
  if (sharding.dims.empty()) return "whole";
  std::string text =
      concat(sharding.shards, " shards along ", sharding.dims.size() == 1 ? "dim" : "dims");
  for (const int64_t dim : sharding.dims)
    text += concat(dim == sharding.dims.front() ? " " : ", ", dim);
  return text;
}

using Rows = std::vector<std::vector<std::string>>;

void add_rows(const store::Source& source, const format::Value& value, const std::string& label,
              const std::string& indent, Rows& rows) {
  const std::vector<store::Branch> branches = store::branches_of(value);
  if (!branches.empty()) {
    if (!label.empty()) rows.push_back({label});
    for (const store::Branch& branch : branches) {
      const bool last = &branch == &branches.back();
      add_rows(source, *branch.value,
               indent + (last ? "└─ " : "├─ ") + format::child_path("", branch.key),
               indent + (last ? "   " : "│  "), rows);
    }
    return;
  }
  const format::Value& bare = store::without_tags(value);
  if (!bare.is(format::Value::Kind::kTensor)) {
    rows.push_back({label, to_string(value, 60)});
    return;
  }
  const store::TensorInfo& tensor = source.tensors()[bare.tensor_index()];
  rows.push_back({label, std::string(dtype_name(tensor.dtype)), layout::to_string(tensor.shape),
                  size_text(tensor.bytes()),
                  sharding_text(sharding_of(source, bare.tensor_index()))});
}

format::Value tensors_as_json(const store::Source& source) {
  format::List tensors;
  for (const store::TensorInfo& tensor : source.tensors()) {
    const Sharding sharding = sharding_of(source, tensors.size());
    tensors.push_back(json_object({{"name", tensor.name},
                                   {"dtype", dtype_name(tensor.dtype)},
                                   {"shape", json_array(tensor.shape)},
                                   {"bytes", tensor.bytes()},
                                   {"shards", sharding.shards},
                                   {"sharded_dims", json_array(sharding.dims)}}));
  }
  return format::Value::list(std::move(tensors));
}

format::List values_as_json(const store::Source& source) {
  format::List values;
  for (const auto& [key, value] : store::list_entries(source.tree())) {
    if (value->is(format::Value::Kind::kTensor)) continue;
    const bool tagged = value->is(format::Value::Kind::kTagged);
    const std::string_view type =
        tagged ? std::string_view(value->tag()) : kind_name(value->kind());
    values.push_back(json_object({{"name", key}, {"type", type}, {"value", *value}}));
  }
  return values;
}

}  // namespace

int inspect(const std::string& path, bool json) {
  const std::unique_ptr<store::Source> source = store::open(path);
  if (!source->doubt().empty()) print_notice("inspect: " + source->doubt());
  const int64_t bytes = source->bytes();
  const int ranks = source->world_size();
  format::List values = values_as_json(*source);
  const std::string& writer = source->writer();
  format::Dict metrics;
  for (const auto& [name, number] : source->metrics()) metrics.set(name, number);

  if (json) {
    format::Value report = json_object({{"path", path},
                                        {"format", source->format_name()},
                                        {"world_size", ranks > 0 ? ranks : format::Value()},
                                        {"writer", writer.empty() ? format::Value() : writer},
                                        {"metrics", metrics},
                                        {"bytes", bytes}});
    report.as_dict().set("companions", json_array(source->companions()));
    report.as_dict().set("tensors", tensors_as_json(*source));
    report.as_dict().set("values", format::Value::list(std::move(values)));
    print_json(report);
    return 0;
  }
  print_line(concat(path, ": ", source->format_name(), ", ",
                    count_text(std::ssize(source->tensors()), "tensor"), " (", size_text(bytes),
                    "), ", count_text(std::ssize(values), "other value"),
                    ranks > 0 ? ", saved by " + count_text(ranks, "rank") : "",
                    writer.empty() ? "" : ", written by " + writer));
  if (!metrics.empty()) print_line("metrics: " + format::to_string(metrics, 1000));
  for (const std::string& companion : source->companions()) print_line("saved with: " + companion);
  Rows rows;
  add_rows(*source, source->tree(), "", "", rows);
  print_table(rows);
  return 0;
}

}  // namespace shardkit::cli
