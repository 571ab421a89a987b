#pragma once

// The names that Hugging Face's libraries give to weights, and which of a folder's files are the
// model.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit::store::foreign {

/// What a name such as model.fp16-00002-of-00003.safetensors says.
struct WeightFile {
  std::string name;
  std::string model;    ///< "model"; also for "pytorch_model", its name as a torch.save file.
  std::string variant;  ///< "fp16", or empty for the main weights.
  bool is_torch = false;
  bool is_index = false;
  int number = 0;
  int count = 0;  ///< Of the files in its series; 0 if it is in none.

  /// Nothing for the name of any other file.
  static std::optional<WeightFile> parse(std::string_view name);
};

/// One index, or the data files of one format; none if the folder has no weights. Throws if the
/// choice is in doubt, or if the names show that a file is lost.
std::vector<WeightFile> choose_weight_files(const std::string& folder,
                                            const std::vector<std::string>& names);

}  // namespace shardkit::store::foreign
