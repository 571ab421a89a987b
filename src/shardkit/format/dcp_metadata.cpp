#include "shardkit/format/dcp_metadata.h"

#include <algorithm>
#include <map>
#include <utility>

#include "shardkit/base/checked.h"
#include "shardkit/base/checksum.h"
#include "shardkit/format/file_name.h"
#include "shardkit/format/pickle_writer.h"
#include "shardkit/format/torch_tensor.h"

namespace shardkit::format {
namespace {

constexpr std::string_view kDcpModule = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kDcpMetadata = "torch.distributed.checkpoint.metadata.Metadata";

constexpr std::string_view kStampWord = "shardkit ";
constexpr size_t kProtocolBytes = 2;
constexpr size_t kStampWordAt = kProtocolBytes + 5;

/// With the protocol that comes before it. `rest` is the pickle that follows.
std::string dcp_stamp(uint64_t id, std::string_view rest) {
  PickleWriter out;
  out.string(concat(kStampWord, to_hex(id), " ", to_hex(checksum(rest) ^ id))).op(PickleOp::kPop);
  return out.finish().substr(0, kDcpStampBytes);
}

class DcpDecoder {
 public:
  explicit DcpDecoder(const Pickle& pickle) : root_(pickle.root().as_call_of(kDcpMetadata)) {
    budget_.allow_for(pickle);
  }

  std::vector<DcpEntry> decode() {
    for_each_pair("storage_data", [&](const PickleNode& index, const PickleNode& info) {
      const PickleNode& offset = index.attribute("offset");
      layout::Shape offsets = offset.is(Kind::kNone) ? layout::Shape() : shape(offset);
      places_[{text(index.attribute("fqn")), std::move(offsets)}] = &info;
    });
    std::map<std::string_view, const PickleNode*> pending;
    for_each_pair("state_dict_metadata", [&](const PickleNode& key, const PickleNode& about) {
      if (!pending.emplace(text(key), &about).second)
        fail("it lists ", quote(key.text()), " twice");
    });

    std::vector<DcpEntry> entries;
    const auto add = [&](const PickleNode& key, const PickleNode* path) {
      if (const auto found = pending.extract(text(key))) {
        entries.push_back(blaming([&] { return "the entry " + quote(found.key()); },
                                  [&] { return entry(found.key(), *found.mapped(), path); }));
      }
    };
    // A planner that does not flatten leaves None here, and a custom one may leave anything.
    if (root_.attribute("planner_data").is(Kind::kDict)) {
      for_each_pair("planner_data", [&](const PickleNode& key, const PickleNode& path) {
        if (key.is(Kind::kString) && path.is(Kind::kTuple)) add(key, &path);
      });
    }
    for_each_pair("state_dict_metadata",
                  [&](const PickleNode& key, const PickleNode& /*about*/) { add(key, nullptr); });
    return entries;
  }

 private:
  using Kind = PickleNode::Kind;

  template <typename Visit>
  void for_each_pair(std::string_view attribute, const Visit& visit) const {
    const PickleNode::Items parts = root_.attribute(attribute).as(Kind::kDict).items();
    for (size_t i = 0; i < parts.size(); i += 2) visit(*parts[i], *parts[i + 1]);
  }

  std::string_view text(const PickleNode& node) {
    budget_.spend(sizeof(Value) + node.string().size());
    return node.string();
  }

  layout::Shape shape(const PickleNode& node) {
    layout::Shape sizes = node.shape();
    budget_.spend(sizeof(layout::Shape) + sizeof(int64_t) * sizes.size());
    return sizes;
  }

  DcpEntry entry(std::string_view key, const PickleNode& about, const PickleNode* path) {
    DcpEntry entry{.key = std::string(key), .path = path != nullptr ? parts(*path) : List{key}};
    if (dcp_key(entry.path) != key) fail("its path is ", quote(dcp_key(entry.path)));
    if (about.is_call_of("torch.distributed.checkpoint.metadata.BytesStorageMetadata")) {
      entry.items.push_back(item(key, {}));
      return entry;
    }
    const PickleNode& tensor =
        about.as_call_of("torch.distributed.checkpoint.metadata.TensorStorageMetadata");
    const std::string_view dtype = tensor.attribute("properties").state().at(0).text();
    entry.dtype = dtype_of_global(dtype);
    if (!entry.dtype) fail_inconclusive("the dtype ", quote(dtype), " is not supported");
    entry.shape = shape(tensor.attribute("size"));
    for (const PickleNode* chunk : tensor.attribute("chunks").as(Kind::kList).items()) {
      layout::Box box{shape(chunk->attribute("offsets")), shape(chunk->attribute("sizes"))};
      if (layout::numel(box.sizes) > 0) entry.items.push_back(item(key, std::move(box)));
    }
    return entry;
  }

  List parts(const PickleNode& path) {
    if (path.items().empty() || path.items().size() > kMaxDepth) {
      fail("its path has ", path.items().size(), " parts; expected 1 to ", kMaxDepth);
    }
    List list;
    for (const PickleNode* part : path.items()) {
      budget_.spend(sizeof(Value));
      list.push_back(part->is(Kind::kInt) ? Value(part->integer()) : Value(text(*part)));
    }
    return list;
  }

  DcpItem item(std::string_view key, layout::Box box) {
    const auto place = places_.extract({key, box.offsets});
    if (!place) fail("no file is given for its part ", layout::to_string(box));
    const PickleNode& info = *place.mapped();
    const PickleNode& transforms = info.attribute("transform_descriptors");
    if (!transforms.is(Kind::kNone) && !transforms.items().empty()) {
      fail_inconclusive(
          "it was saved through the extension ", quote(transforms.at(0).string()),
          ", which is not supported; load it with PyTorch and save it without `_extensions`");
    }
    DcpItem item{.box = std::move(box),
                 .file = std::string(text(info.attribute("relative_path"))),
                 .offset = info.attribute("offset").integer(),
                 .length = info.attribute("length").integer()};
    check_stays_in_folder(item.file);
    if (item.offset < 0 || item.length <= 0 || checked_add(item.offset, item.length) < 0) {
      fail("it is said to take ", item.length, " bytes from offset ", item.offset);
    }
    return item;
  }

  const PickleNode& root_;
  ExpansionBudget budget_;
  std::map<std::pair<std::string_view, layout::Shape>, const PickleNode*> places_;
};

void write_dcp_tensor(PickleWriter& out, const DcpEntry& entry) {
  out.begin_object(kDcpModule, "TensorStorageMetadata").string("properties");
  // The state is (dtype, layout, requires_grad, memory format, pin_memory).
  out.global(kDcpModule, "TensorProperties").op(PickleOp::kEmptyTuple).op(PickleOp::kNewObj);
  out.op(PickleOp::kMark).global("torch", dtype_name(*entry.dtype));
  out.begin_call("torch.serialization", "_get_layout").string("torch.strided").end_call();
  out.value(false).begin_call(kDcpModule, "_MEM_FORMAT_ENCODING").integer(0).end_call();
  out.value(false).op(PickleOp::kTuple).op(PickleOp::kBuild);
  out.string("size").torch_size(entry.shape).string("chunks").op(PickleOp::kEmptyList);
  for (const DcpItem& item : entry.items) {
    out.begin_object(kDcpModule, "ChunkStorageMetadata");
    out.string("offsets").torch_size(item.box.offsets).string("sizes").torch_size(item.box.sizes);
    out.end_object().op(PickleOp::kAppend);
  }
  out.end_object();
}

void write_dcp_places(PickleWriter& out, const DcpEntry& entry) {
  int64_t position = 0;
  for (const DcpItem& item : entry.items) {
    out.begin_object(kDcpModule, "MetadataIndex").string("fqn").string(entry.key);
    out.string("index").value(entry.dtype ? Value(position++) : Value());
    if (entry.dtype) out.string("offset").torch_size(item.box.offsets);
    out.end_object().begin_object("torch.distributed.checkpoint.filesystem", "_StorageInfo");
    out.string("relative_path").string(item.file).string("offset").integer(item.offset);
    out.string("length").integer(item.length).end_object().op(PickleOp::kSetItem);
  }
}

std::optional<std::string> python_repr(const Value& value) {
  using enum Value::Kind;
  if (value.is(kNone) || value.is(kBool) || value.is(kInt) || value.is(kFloat))
    return to_string(value);
  if (value.is(kString)) {
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '\'' && c != '\\'; };
    if (!std::ranges::all_of(value.as_string(), is_plain)) return std::nullopt;
    return "'" + value.as_string() + "'";
  }
  if (!value.is(kTuple)) return std::nullopt;
  std::string text = "(";
  for (const Value& item : value.items()) {
    const std::optional<std::string> part = python_repr(item);
    if (!part) return std::nullopt;
    text.append(text.size() > 1 ? ", " : "").append(*part);
  }
  return text + (value.items().size() == 1 ? ",)" : ")");
}

}  // namespace

std::optional<std::string> python_str(const Value& value) {
  return value.is(Value::Kind::kString) ? value.as_string() : python_repr(value);
}

std::vector<DcpEntry> decode_dcp_metadata(std::string bytes) {
  const std::optional<uint64_t> id = stamped_id(bytes);
  if (id && !bytes.starts_with(dcp_stamp(*id, std::string_view(bytes).substr(kDcpStampBytes))))
    fail("it is damaged: it does not have the checksum that it begins with");
  const Pickle pickle(std::move(bytes));
  if (pickle.root().is(PickleNode::Kind::kCall) && !pickle.root().is_call_of(kDcpMetadata)) {
    refuse_pickled_class(pickle.root().callee());
  }
  // Whatever else a framework has hung on the index, such as Megatron's plans, is never looked at.
  return DcpDecoder(pickle).decode();
}

std::string encode_dcp_metadata(const std::vector<DcpEntry>& entries) {
  PickleWriter out;
  out.begin_object(kDcpModule, "Metadata").string("state_dict_metadata").op(PickleOp::kEmptyDict);
  for (const DcpEntry& entry : entries) {
    out.string(entry.key);
    if (entry.dtype) {
      write_dcp_tensor(out, entry);
    } else {
      out.global(kDcpModule, "BytesStorageMetadata")
          .op(PickleOp::kEmptyTuple)
          .op(PickleOp::kNewObj);
    }
    out.op(PickleOp::kSetItem);
  }
  out.string("planner_data").op(PickleOp::kEmptyDict);
  for (const DcpEntry& entry : entries) {
    out.string(entry.key).value(Value::tuple(entry.path)).op(PickleOp::kSetItem);
  }
  out.string("storage_data").op(PickleOp::kEmptyDict);
  for (const DcpEntry& entry : entries) write_dcp_places(out, entry);
  return out.string("version").string("1.0.0").end_object().finish();
}

std::string stamp_dcp_metadata(std::string_view bytes, uint64_t id) {
  bytes.remove_prefix(kProtocolBytes);
  return dcp_stamp(id, bytes).append(bytes);
}

std::optional<uint64_t> stamped_id(std::string_view start) {
  if (std::ssize(start) < kDcpStampBytes || !start.substr(kStampWordAt).starts_with(kStampWord))
    return std::nullopt;
  return from_hex(start.substr(kStampWordAt + kStampWord.size(), 16));
}

std::string dcp_key(const List& path) {
  std::string key;
  for (const Value& part : path) {
    if (&part != path.data()) key += '.';
    key += part.is(Value::Kind::kInt) ? std::to_string(part.as_int()) : part.as_string();
  }
  return key;
}

}  // namespace shardkit::format
