#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/format/hugging_face.h"
#include "shardkit/store/source.h"

namespace shardkit::store::foreign {

/// Recognises what is at `path`, which exists, and opens it. Null if it is in no foreign format.
std::unique_ptr<Source> open(const std::string& path, io::FileSystem& files);

/// Opens the safetensors or `pytorch_model.bin` weights in a folder. Null if it has none.
std::unique_ptr<Source> open_weights(const std::string& folder, io::FileSystem& files);

/// Whether a file of this name makes `open` take its folder for a checkpoint.
bool marks_a_checkpoint(std::string_view name);

/// Whether a folder has the index of a DCP checkpoint.
bool has_dcp(const std::string& folder, io::FileSystem& files);

// The readers that `open` chooses among. `parts` are the paths of the files that make up `path`.

/// `parts` is the .metadata file, or those of all ranks if they saved without collectives.
std::unique_ptr<Source> open_dcp(const std::string& path, const std::vector<std::string>& parts,
                                 io::FileSystem& files);

/// `index` maps names to paths, and is empty if there is none.
std::unique_ptr<Source> open_safetensors(const std::string& path,
                                         const std::vector<std::string>& parts,
                                         const format::WeightMap& index, io::FileSystem& files);

/// Several parts must each hold a mapping; together they hold all of `index`.
std::unique_ptr<Source> open_torch_save(const std::string& path,
                                        const std::vector<std::string>& parts,
                                        const format::WeightMap& index, io::FileSystem& files);

/// Throws unless `state` has every name in `index`.
void check_index_is_met(const format::WeightMap& index, const format::Dict& state);

}  // namespace shardkit::store::foreign
