// Stands in for libFuzzer: gives a fuzzer each file in a folder, once. It needs no clang.
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int argc, char** argv) {
  if (argc != 2 || std::filesystem::is_empty(argv[1])) {
    std::cerr << "expected one folder with inputs in it\n";
    return 2;
  }
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    std::cerr << entry.path() << '\n';
    std::ifstream file(entry.path(), std::ios::binary);
    std::vector<uint8_t> input(std::istreambuf_iterator<char>(file), {});
    input.shrink_to_fit();  // So that ASan notices a read past its end.
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
  return 0;
}
