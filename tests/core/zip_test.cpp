#include "shardkit/format/zip.h"

#include <gmock/gmock.h>

#include <map>

namespace shardkit::test {
namespace {

TEST(Zip, TheCrcIsTheStandardOneAndContinues) {
  EXPECT_EQ(format::zip_crc("123456789"), 0xcbf43926);
  EXPECT_EQ(format::zip_crc("6789", format::zip_crc({}, format::zip_crc("12345"))), 0xcbf43926);
}

TEST(Zip, EntriesPastFourGibibytesAreFound) {
  const std::string zeros(size_t{1} << 20, '\0');
  const uint64_t large = 4097 * zeros.size();
  std::map<uint64_t, char> sparse;
  uint64_t size = 0;
  format::ZipWriter writer([&](std::string_view bytes) {
    for (size_t i = 0; bytes.size() != zeros.size() && i < bytes.size(); ++i)
      sparse[size + i] = bytes[i];
    size += bytes.size();
  });
  writer.add("before", "small");
  writer.begin("large", large);
  for (uint64_t at = 0; at < large; at += zeros.size()) writer.append(zeros);
  writer.add("after", "far away");
  writer.finish();

  const format::ReadRange read = [&](uint64_t offset, size_t count) {
    std::string bytes;
    for (size_t i = 0; i < count; ++i) bytes += sparse[offset + i];
    return bytes;
  };
  const auto zip = format::ZipDirectory::parse(read, size);
  EXPECT_EQ(zip.at("large").size, large);
  EXPECT_EQ(read(zip.locate(read, "before"), 5), "small");
  EXPECT_EQ(read(zip.locate(read, "after"), 8), "far away");
  EXPECT_EQ(zip.at("after").crc, format::zip_crc("far away"));
  for (const auto& [name, entry] : zip.entries) EXPECT_EQ(zip.locate(read, name) % 64, 0) << name;
}

}  // namespace
}  // namespace shardkit::test
