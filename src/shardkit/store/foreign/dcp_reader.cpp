#include <algorithm>
#include <map>
#include <tuple>

#include "shardkit/format/dcp_metadata.h"
#include "shardkit/store/foreign/chunked_source.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store::foreign {
namespace {

using format::DcpEntry;
using format::DcpItem;

/// Rebuilds the nested state from its flattened entries.
class DcpNester {
 public:
  explicit DcpNester(size_t entry_count) : gaps_left_(entry_count + (1 << 16)) {}

  void put(const DcpEntry& entry, format::Value value) {
    using Kind = format::Value::Kind;
    format::Value* node = &root_;
    for (const format::Value& part : entry.path) {
      const bool in_list = part.is(Kind::kInt);
      if (node->is(Kind::kNone)) *node = in_list ? format::Value::list({}) : format::Dict();
      if (!node->is(in_list ? Kind::kList : Kind::kDict)) refuse(entry);
      if (in_list) {
        node = &list_item(node->items(), part.as_int());
      } else {
        format::Value* found = node->as_dict().find(part);
        node = found != nullptr ? found : &node->as_dict().set(part, {});
      }
    }
    if (!node->is(Kind::kNone)) refuse(entry);
    *node = std::move(value);
  }

  format::Value take() { return std::move(root_); }

 private:
  [[noreturn]] static void refuse(const DcpEntry& entry) {
    fail("the path of ", quote(entry.key), " collides with another entry's");
  }

  /// An empty mapping in a list leaves no entry. DCP puts None in such a gap, and so do we.
  format::Value& list_item(format::List& list, int64_t position) {
    if (position < 0 || position - std::ssize(list) > gaps_left_) {
      fail("a path has the position ", position, " in a list of ", list.size());
    }
    if (position >= std::ssize(list)) {
      gaps_left_ -= position - std::ssize(list);
      list.resize(position + 1);
    }
    return list[position];
  }

  format::Value root_ = format::Dict();
  int64_t gaps_left_;
};

/// The mapping as `optimizer.state_dict()` gave it, if that is what it is. DCP turns the keys of
/// "state" into strings, and `load_state_dict` would pass over such entries in silence.
void restore_optimizer_positions(format::Dict& entries) {
  using Kind = format::Value::Kind;
  format::Value* states = entries.find("state");
  const format::Value* groups = entries.find("param_groups");
  if (states == nullptr || !states->is(Kind::kDict)) return;
  if (groups == nullptr || !groups->is(Kind::kList)) return;
  format::Dict positions;
  for (const format::Value& group : groups->items()) {
    const format::Value* members = group.is(Kind::kDict) ? group.as_dict().find("params") : nullptr;
    if (members == nullptr || !members->has_items()) return;
    for (const format::Value& member : members->items()) {
      if (member.is(Kind::kInt)) positions.set(std::to_string(member.as_int()), member);
    }
  }
  if (positions.empty()) return;
  format::Dict restored;
  for (const auto& [key, state] : states->as_dict()) {
    const format::Value* position = positions.find(key);
    restored.set(position != nullptr ? *position : key, state);
  }
  *states = std::move(restored);
}

void restore_optimizers(format::Value& node) {
  if (node.is(format::Value::Kind::kList)) {
    for (format::Value& item : node.items()) restore_optimizers(item);
  } else if (node.is(format::Value::Kind::kDict)) {
    format::Dict& entries = node.as_dict();
    for (size_t i = 0; i < entries.size(); ++i) restore_optimizers(entries.value_at(i));
    restore_optimizer_positions(entries);
  }
}

class DcpReader {
 public:
  DcpReader(const std::string& folder, io::FileSystem& files)
      : folder_(folder), files_(files), catalog_(files) {}

  void add_metadata(const std::string& path) {
    std::string bytes = read_stored_file(files_, path, format::kMaxPickleBytes);
    std::vector<DcpEntry> entries = in_file(path, [&] {
      std::vector<DcpEntry> decoded = format::decode_dcp_metadata(std::move(bytes));
      check_items_are_apart(decoded);
      return decoded;
    });
    for (DcpEntry& entry : entries) {
      for (const DcpItem& item : entry.items) file_of(item);
      const auto [found, is_new] = positions_.try_emplace(entry.key, entries_.size());
      if (is_new) {
        entries_.push_back(std::move(entry));
      } else {
        merge(entries_[found->second], entry);
      }
    }
  }

  std::unique_ptr<Source> finish() && {
    DcpNester nester(entries_.size());
    for (DcpEntry& entry : entries_) {
      format::Value value = entry.dtype ? add_tensor(entry) : read_value(entry);
      in_file(folder_, [&] { nester.put(entry, std::move(value)); });
      entry = {};  // With many chunks, the index is most of our memory.
    }
    format::Value tree = nester.take();
    restore_optimizers(tree);
    // Megatron and Lightning keep what is not sharded in a torch.save file of their own.
    for (const std::string_view name : {"common.pt", "meta.pt"}) {
      const std::string path = io::join_path(folder_, name);
      if (files_.status(path)) catalog_.companions.push_back(path);
    }
    return std::move(catalog_).finish("dcp", folder_, std::move(tree));
  }

 private:
  /// A damaged offset that lands on another item would pass that item's CRC.
  static void check_items_are_apart(const std::vector<DcpEntry>& entries) {
    std::vector<const DcpItem*> items;
    for (const DcpEntry& entry : entries) {
      for (const DcpItem& item : entry.items) items.push_back(&item);
    }
    std::ranges::sort(items, {},
                      [](const DcpItem* item) { return std::tie(item->file, item->offset); });
    for (size_t i = 1; i < items.size(); ++i) {
      const DcpItem& before = *items[i - 1];
      if (before.file == items[i]->file && before.offset + before.length > items[i]->offset) {
        fail("two items overlap at byte ", items[i]->offset, " of ", quote(before.file));
      }
    }
  }

  size_t file_of(const DcpItem& item) {
    return catalog_.files.add(io::join_path(folder_, item.file), item.offset + item.length);
  }

  template <typename Work>
  auto in_item(const DcpEntry& entry, const DcpItem& item, const Work& work) {
    return blaming(
        [&] { return concat(quote(entry.key), " in ", quote(io::join_path(folder_, item.file))); },
        work);
  }

  uint32_t fingerprint(const DcpEntry& entry, const DcpItem& item) {
    return in_item(entry, item, [&] {
      const format::ReadRange read = catalog_.files.reader(file_of(item), item.offset);
      return format::TorchArchive::parse(read, item.length, catalog_.budget).fingerprint;
    });
  }

  /// Without collectives, each rank lists its own shards, and its own copy of all that is
  /// replicated.
  void merge(DcpEntry& into, const DcpEntry& other) {
    const auto differ = [&] {
      fail_inconclusive("the ranks that saved ", quote(folder_),
                        " without collectives hold different values of ", quote(into.key),
                        "; load it with PyTorch on the same ranks");
    };
    if (into.dtype != other.dtype || into.shape != other.shape) differ();
    for (const DcpItem& item : other.items) {
      const auto same = std::ranges::find(into.items, item.box, &DcpItem::box);
      if (same == into.items.end()) {
        into.items.push_back(item);
      } else if (fingerprint(into, *same) != fingerprint(other, item)) {
        differ();
      }
    }
  }

  format::Value add_tensor(DcpEntry& entry) {
    std::vector<Chunk> chunks;
    for (DcpItem& item : entry.items) {
      chunks.push_back({.box = std::move(item.box),
                        .view = {.storage = {file_of(item), item.offset, item.length}},
                        .archived = true});
    }
    return catalog_.add_tensor(*entry.dtype, entry.shape, std::move(chunks));
  }

  format::Value read_value(const DcpEntry& entry) {
    const DcpItem& item = entry.items.front();
    return in_item(entry, item,
                   [&] { return catalog_.add_archive(file_of(item), item.offset, item.length); });
  }

  const std::string& folder_;
  io::FileSystem& files_;
  Catalog catalog_;
  std::vector<DcpEntry> entries_;
  std::map<std::string, size_t> positions_;
};

}  // namespace

std::unique_ptr<Source> open_dcp(const std::string& path, const std::vector<std::string>& parts,
                                 io::FileSystem& files) {
  DcpReader reader(path, files);
  for (const std::string& part : parts) reader.add_metadata(part);
  return std::move(reader).finish();
}

}  // namespace shardkit::store::foreign
