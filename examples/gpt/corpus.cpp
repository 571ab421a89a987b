#include "corpus.h"

#include <c10/util/error.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <iomanip>
#include <random>
#include <vector>

namespace gpt {
namespace {

constexpr int64_t kParts = 10;

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 65536> block{};
  while (file.read(block.data(), block.size()).gcount() > 0)
    text.append(block.data(), file.gcount());
  TORCH_CHECK(file.eof(), "cannot read the text ", std::quoted(path), ": ",
              c10::utils::str_error(errno));
  return text;
}

}  // namespace

Corpus::Corpus(const std::string& path, int64_t context) {
  std::string text = read_text(path);
  const int64_t size = std::ssize(text);
  const int64_t window = context + 1;
  TORCH_CHECK(size / kParts >= window, "the text ", std::quoted(path),
              size == 0 ? " is empty" : c10::str(" has only ", size, " bytes"),
              ", but a context of ", context, " needs at least ", kParts * window,
              " bytes; give a longer text");
  const auto bytes = torch::from_blob(text.data(), {size}, torch::kUInt8).clone();
  const int64_t split = size - (size / kParts);
  training_ = bytes.slice(0, 0, split).unfold(0, window, 1);
  validation_ = bytes.slice(0, split).unfold(0, window, 1);
}

torch::Tensor Corpus::training_batch(int64_t size, int64_t seed, int64_t step) const {
  std::seed_seq seeds{seed, step};
  std::mt19937_64 random(seeds);
  std::vector<torch::Tensor> rows(size);
  for (auto& row : rows) row = training_[static_cast<int64_t>(random() % training_.size(0))];
  return torch::stack(rows).to(torch::kInt64);
}

torch::Tensor Corpus::validation_batch(int64_t size) const {
  std::vector<torch::Tensor> rows(size);
  for (int64_t i = 0; i < size; ++i) rows[i] = validation_[i * validation_.size(0) / size];
  return torch::stack(rows).to(torch::kInt64);
}

}  // namespace gpt
