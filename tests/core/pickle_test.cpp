#include "shardkit/format/pickle.h"

#include <gmock/gmock.h>

#include "shardkit/format/pickle_value.h"
#include "shardkit/format/pickle_writer.h"
#include "shardkit/format/unreadable.h"
#include "shardkit/format/value_tags.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using namespace std::string_literals;

format::Value unpickled(std::string bytes) {
  std::vector<format::TorchTensor> tensors;
  format::ExpansionBudget budget;
  format::Value value = decode_pickled_value(format::Pickle(std::move(bytes)), tensors, budget);
  format::refuse_unreadable(value);
  return value;
}

std::string unpickling_error(const std::string& bytes) {
  return thrown_by([&] { unpickled(bytes); });
}

format::Value value_of_every_pickled_kind() {
  using format::Value;
  const auto tagged = [](std::string_view tag, Value inner) {
    return Value::tagged(std::string(tag), std::move(inner));
  };
  format::Dict keys;
  keys.set(1, Value::set({true, "a"}));
  keys.set(Value::tuple({Value(), 2.5}), Value::frozen_set({}));
  return Value::list({
      Value::tuple({0, 255, 256, -1, INT32_MIN, int64_t{1} << 31, INT64_MIN, INT64_MAX}),
      Value::integer_from_hex("8000000000000000"),
      Value::integer_from_hex("-8000000000000001"),
      Value::integer_from_hex("-1" + std::string(600, '0')),
      std::complex<double>(-0.0, 1e-310),
      Value::bytes("\0\x7f\x80\xff"s),
      keys,
      tagged(format::tags::kCounter, keys),
      tagged(format::tags::kByteArray, Value::bytes("")),
      tagged(format::tags::kBytesIo, Value::bytes("log")),
      tagged(format::tags::kDeque, Value::tuple({Value::list({1, "a"}), 5})),
      tagged(format::tags::kDevice, "cuda:1"),
      tagged(format::tags::kDType, "bfloat16"),
      tagged(format::tags::kSize, Value::tuple({2, 3})),
      tagged(format::tags::kNumpyScalar, Value::tuple({">i2", Value::bytes("ab")})),
      tagged(format::tags::kNumpyArray,
             Value::tuple({"<U1", Value::tuple({1, 1}), Value::bytes("abcd")})),
  });
}

TEST(Pickle, ReadsWhatPythonWrote) {
  // a = [1, -300]; pickle.dumps({"k": (a, a, 2**64, 0.5, b"\xff", {None})}, protocol=4)
  const format::Value found = unpickled(
      "\x80\x04\x95\x35\0\0\0\0\0\0\0}\x94\x8c\x01k\x94(]\x94(K\x01J\xd4\xfe\xff\xff"
      "eh\x02\x8a\x09\0\0\0\0\0\0\0\0\x01G?\xe0\0\0\0\0\0\0C\x01\xff\x94\x8f\x94(N\x90t\x94s."s);
  EXPECT_EQ(to_string(found, 200),
            R"({"k": ([1, -300], [1, -300], 0x10000000000000000, 0.5, <1 bytes>, set(None))})");
}

TEST(Pickle, EveryKindOfValueComesBack) {
  const format::Value value = value_of_every_pickled_kind();
  EXPECT_EQ(unpickled(format::PickleWriter().value(value).finish()), value);
}

TEST(Pickle, EveryTruncationIsRefused) {
  const std::string bytes = format::PickleWriter().value(value_of_every_pickled_kind()).finish();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(unpickling_error(bytes.substr(0, size)), testing::HasSubstr("cut short")) << size;
  }
}

TEST(Pickle, MalformedProgramsAreRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {".", "has not made"},
      {"N(\x85.", "has not made"},
      {"Nt.", "has not opened"},
      {"NN.", "before its end"},
      {"h\x05.", "has not filled"},
      {"Nr\xff\xff\xff\x7f.", "jumps to slot"},
      {"}(Nu.", "key with no value"},
      {")Na.", "expected a container"},
      {"N)R.", "expected a class"},
      {"\x8e\xff\xff\xff\xff\xff\xff\xff\xff.", "cut short"},
      {"]q\0h\0a."s, "contains itself"},
      {"N" + std::string(100'000, '\x85') + ".", "limit of 100"},
      {"cos\nsystem\n(S'true'\ntR.", R"("os.system")"},
      {"cos\nsystem\n)R.", R"("os.system")"},
      {"ccollections\nOrderedDict\n)R)R.", R"("collections.OrderedDict.<result>")"},
      {"(cold\nStyle\no.", R"("old.Style")"},
      {"(o.", "has not made"},
      {"I12x\n.", "malformed integer"},
      {"]cos\nsystem\n)Ra.", R"("0" is pickled with "os.system")"},
  };
  for (const auto& [bytes, reason] : cases) {
    EXPECT_THAT(unpickling_error(bytes), testing::HasSubstr(reason));
  }
}

TEST(Pickle, SharedReferencesCannotExpandWithoutBound) {
  std::string bytes = format::PickleWriter().string(std::string(10'000, 'x')).finish();
  bytes.pop_back();
  for (int level = 0; level < 60; ++level) bytes += "q\0h\0\x86"s;  // x = (x, x)
  EXPECT_THAT(unpickling_error(bytes + "."), testing::HasSubstr("expand past the limit"));
}

TEST(Pickle, ATagCannotMakeUsNameAFunction) {
  for (const std::string_view tag : {format::tags::kDType, std::string_view("pickle")}) {
    const auto value = format::Value::tagged(std::string(tag), "load");
    EXPECT_THAT(thrown_by([&] { format::PickleWriter().value(value, {}, "key"); }),
                testing::HasSubstr(R"("key" is a value of the kind)"));
  }
}

TEST(Pickle, ATensorMustLieInsideItsStorage) {
  const std::string bytes = format::PickleWriter().tensor(DType::kInt8, {2, 3}, 0).finish();
  const auto with = [&](const std::string& before, const std::string& after) {
    return unpickling_error(std::string(bytes).replace(bytes.find(before), before.size(), after));
  };
  EXPECT_EQ(unpickling_error(bytes), "");
  EXPECT_THAT(with("QK\0"s, "QK\1"), testing::HasSubstr("reaches element 6 of a storage of 6"));
  EXPECT_THAT(with("K\3K\1t", "K\3J\xff\xff\xff\xfft"), testing::HasSubstr("strides [3, -1]"));
  EXPECT_THAT(with("K\3K\1t", "K\3t"), testing::HasSubstr("strides [3]"));
}

}  // namespace
}  // namespace shardkit::test
