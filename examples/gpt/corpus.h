#pragma once

#include <torch/types.h>

#include <cstdint>
#include <string>

namespace gpt {

/// A text file, cut into windows of `context` + 1 bytes. Its last tenth is kept for validation.
/// Batches are those of the whole job, so they do not depend on the number of ranks.
class Corpus {
 public:
  /// Throws if the file cannot be read, or is too short.
  Corpus(const std::string& path, int64_t context);

  /// It depends on the arguments alone, so a checkpoint needs no position in the data.
  [[nodiscard]] torch::Tensor training_batch(int64_t size, int64_t seed, int64_t step) const;
  /// Always the same windows, spread evenly.
  [[nodiscard]] torch::Tensor validation_batch(int64_t size) const;

 private:
  // Overlapping views of the text, with one row for each offset.
  torch::Tensor training_;
  torch::Tensor validation_;
};

}  // namespace gpt
