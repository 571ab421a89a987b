#include "shardkit/store/foreign/chunked_source.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store::foreign {

std::unique_ptr<Source> open_torch_save(const std::string& path,
                                        const std::vector<std::string>& parts,
                                        const format::WeightMap& index, io::FileSystem& files) {
  Catalog catalog(files);
  format::Value tree = format::Dict();
  for (const std::string& part : parts) {
    const size_t file = catalog.files.add(part);
    const int64_t size = catalog.files.open(file).size();
    in_file(part, [&] {
      format::Value state = catalog.add_archive(file, 0, size);
      if (index.empty() && parts.size() == 1) {
        tree = std::move(state);
        return;
      }
      for (const auto& [name, value] : state.as_dict()) {
        const auto listed = index.find(name.as_string());
        if (listed != index.end() && listed->second != part) continue;
        if (tree.as_dict().find(name) != nullptr) {
          fail_inconclusive(quote(name.as_string()), " is also in another file of ", quote(path),
                            "; name the one file to read");
        }
        tree.as_dict().set(name, value);
      }
    });
  }
  if (!index.empty()) check_index_is_met(index, tree.as_dict());
  return std::move(catalog).finish("torch", path, std::move(tree));
}

}  // namespace shardkit::store::foreign
