#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/optim/muon_options.h"
#include "shardkit/optim/muon_plan.h"

namespace shardkit::optim {

/// Throws for options that no step can have.
void check_muon_options(const MuonOptions& options);

struct MuonTensors {
  at::Tensor param, grad, momentum_buffer;  ///< Local shards.
  size_t layout = 0;                        ///< From `add_layout`.
  size_t position = 0;                      ///< In the optimizer. Ranks compare it.
  MuonOptions options;
};

/// Muon's step for the parameters on one mesh. Each matrix's momentum goes to an owner, which
/// orthogonalises it and sends back the update. Every rank must make each call.
class MuonStep {
 public:
  /// With no mesh it steps parameters that this rank holds whole, on one device.
  explicit MuonStep(std::shared_ptr<comm::MeshState> mesh) : mesh_(std::move(mesh)) {}

  size_t add_layout(const layout::Shape& shape, const std::vector<MatrixLayout::Part>& parts);
  /// If ranks list different parameters, all throw and nothing has changed.
  void run(const std::vector<MuonTensors>& tensors);

 private:
  Channel& channel() const;
  void agree_on_plan(const std::vector<MuonTensors>& tensors);

  std::shared_ptr<comm::MeshState> mesh_;
  std::deque<MatrixLayout> layouts_;
  std::string planned_for_;
  std::vector<MuonRound> rounds_;
};

}  // namespace shardkit::optim
