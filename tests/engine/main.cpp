#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "world.h"

const shardkit::Mesh& shardkit::testing::world() {
  static const Mesh mesh = Mesh::from_environment();
  return mesh;
}

namespace {

/// Ranks other than the first print only their failures.
class FailurePrinter final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "rank " << std::getenv("RANK") << ": " << result << '\n';
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (shardkit::testing::world().rank() != 0) {
    auto& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  return RUN_ALL_TESTS();
}
