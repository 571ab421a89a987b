#include "shardkit/state/optimizer_kinds.h"

#include <c10/util/Type.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "shardkit/optim/muon_options.h"
#include "shardkit/state/plain.h"

namespace shardkit::state {
namespace {

namespace lib = torch::optim;

// Each struct lists a kind's options and tensors by calling `visit(name, field)`.

template <typename OptionsType, typename StateType>
struct AdamFields {
  using Options = OptionsType;
  using State = StateType;
  static constexpr bool kDecoupled = std::same_as<Options, lib::AdamWOptions>;

  static void options(auto& of, const auto& visit) {
    visit("lr", of.lr());
    visit("betas", of.betas());
    visit("eps", of.eps());
    visit("weight_decay", of.weight_decay());
    visit("amsgrad", of.amsgrad());
  }
  static void tensors(auto& of, const auto& visit) {
    visit("exp_avg", of.exp_avg());
    visit("exp_avg_sq", of.exp_avg_sq());
    visit("max_exp_avg_sq", of.max_exp_avg_sq());
  }
  static bool uses(const Options& options, std::string_view key) {
    return key != "max_exp_avg_sq" || options.amsgrad();
  }
  static void python_only(Dict& out) {
    out.set("capturable", false);
    out.set("fused", {});
    out.set("decoupled_weight_decay", kDecoupled);
  }
};

struct SgdFields {
  using Options = lib::SGDOptions;
  using State = lib::SGDParamState;

  static void options(auto& of, const auto& visit) {
    visit("lr", of.lr());
    visit("momentum", of.momentum());
    visit("dampening", of.dampening());
    visit("weight_decay", of.weight_decay());
    visit("nesterov", of.nesterov());
  }
  static void tensors(auto& of, const auto& visit) {
    visit("momentum_buffer", of.momentum_buffer());
  }
  static bool uses(const Options& options, std::string_view /*key*/) {
    return options.momentum() != 0;
  }
  static void python_only(Dict& out) { out.set("fused", {}); }
};

struct RmspropFields {
  using Options = lib::RMSpropOptions;
  using State = lib::RMSpropParamState;

  static void options(auto& of, const auto& visit) {
    visit("lr", of.lr());
    visit("momentum", of.momentum());
    visit("alpha", of.alpha());
    visit("eps", of.eps());
    visit("centered", of.centered());
    visit("weight_decay", of.weight_decay());
  }
  static void tensors(auto& of, const auto& visit) {
    visit("square_avg", of.square_avg());
    visit("momentum_buffer", of.momentum_buffer());
    visit("grad_avg", of.grad_avg());
  }
  static bool uses(const Options& options, std::string_view key) {
    if (key == "momentum_buffer") return options.momentum() > 0;
    return key != "grad_avg" || options.centered();
  }
  static void python_only(Dict& out) { out.set("capturable", false); }
};

struct AdagradFields {
  using Options = lib::AdagradOptions;
  using State = lib::AdagradParamState;

  static void options(auto& of, const auto& visit) {
    visit("lr", of.lr());
    visit("lr_decay", of.lr_decay());
    visit("eps", of.eps());
    visit("weight_decay", of.weight_decay());
    visit("initial_accumulator_value", of.initial_accumulator_value());
  }
  static void tensors(auto& of, const auto& visit) { visit("sum", of.sum()); }
  static bool uses(const Options& /*options*/, std::string_view /*key*/) { return true; }
  static void python_only(Dict& out) { out.set("fused", {}); }
};

struct MuonFields {
  using Options = optim::MuonGroupOptions;
  using State = optim::MuonParamState;

  static void options(auto& of, const auto& visit) {
    visit("lr", of.lr);
    visit("weight_decay", of.weight_decay);
    visit("momentum", of.momentum);
    visit("nesterov", of.nesterov);
    visit("ns_coefficients", of.ns_coefficients);
    visit("eps", of.eps);
    visit("ns_steps", of.ns_steps);
    visit("adjust_lr_fn", of.adjust_lr_fn);
  }
  static void tensors(auto& of, const auto& visit) { visit("momentum_buffer", of.momentum_buffer); }
  static bool uses(const Options& /*options*/, std::string_view /*key*/) { return true; }
};

template <typename Fields>
class KindWith final : public OptimizerKind {
  using Options = typename Fields::Options;
  using State = typename Fields::State;
  static constexpr bool kCountsSteps = requires(State state) { state.step(); };

 public:
  Dict write_options(const lib::OptimizerOptions& options) const override {
    Dict out;
    StateDict no_tensors;
    Fields::options(static_cast<const Options&>(options), [&](const char* name, const auto& field) {
      out.set(name, plain::encode(field, no_tensors));
    });
    if constexpr (requires { Fields::python_only(out); }) {
      out.set("maximize", false);
      out.set("foreach", {});
      out.set("differentiable", false);
      Fields::python_only(out);
    }
    return out;
  }

  std::unique_ptr<lib::OptimizerOptions> read_options(const Dict& saved,
                                                      const std::string& path) const override {
    auto options = std::make_unique<Options>(/*lr=*/0.0);
    Fields::options(*options, [&]<typename T>(const char* name, T& field) {
      const Value* value = saved.find(name);
      if (value == nullptr)
        fail(quote(path), " has no ", quote(name), ", so another kind of optimizer saved it");
      field = plain::decode<T>(*value, {}, format::child_path(path, name));
    });
    const Dict own = write_options(*options);
    for (const std::string_view name : {"maximize", "decoupled_weight_decay"}) {
      const Value* value = saved.find(name);
      const bool matters = name == "maximize" || own.at("weight_decay") != Value(0.0);
      if (matters && value != nullptr && own.find(name) != nullptr && *value != own.at(name)) {
        fail(quote(path), " was saved with ", name, "=", format::to_string(*value),
             ", which this optimizer does not do");
      }
    }
    return options;
  }

  std::vector<std::string> state_keys(const lib::OptimizerOptions& options) const override {
    std::vector<std::string> keys;
    if (kCountsSteps) keys.emplace_back("step");
    State blank;
    Fields::tensors(blank, [&](const char* name, const at::Tensor& /*field*/) {
      if (Fields::uses(static_cast<const Options&>(options), name)) keys.emplace_back(name);
    });
    return keys;
  }

  ParameterState write_state(const lib::OptimizerParamState& state) const override {
    if (typeid(state) != typeid(State)) {
      fail("an optimizer keeps a ", c10::demangle(typeid(state).name()),
           ", whose fields are unknown; list its state in a Stateful");
    }
    const auto& own = static_cast<const State&>(state);
    ParameterState out;
    if constexpr (kCountsSteps) out.step = own.step();
    Fields::tensors(own, [&](const char* name, const at::Tensor& field) {
      if (field.defined()) out.tensors.emplace_back(name, field);
    });
    return out;
  }

  std::unique_ptr<lib::OptimizerParamState> read_state(const ParameterState& state) const override {
    auto own = std::make_unique<State>();
    if constexpr (kCountsSteps) own->step(state.step.value_or(0));
    Fields::tensors(*own, [&](const char* name, at::Tensor& field) {
      for (const auto& [key, tensor] : state.tensors) {
        if (key == name) field = tensor;
      }
    });
    return own;
  }

  bool always_has_state() const override { return std::same_as<Fields, AdagradFields>; }
};

template <typename Fields>
const OptimizerKind* kind_if(const lib::Optimizer& optimizer) {
  static const KindWith<Fields> kind;
  // A derived options type may have fields that would be lost.
  const lib::OptimizerOptions& defaults = optimizer.defaults();
  return typeid(defaults) == typeid(typename Fields::Options) ? &kind : nullptr;
}

}  // namespace

const OptimizerKind& OptimizerKind::of(const lib::Optimizer& optimizer, const std::string& path) {
  for (const OptimizerKind* kind :
       {kind_if<AdamFields<lib::AdamOptions, lib::AdamParamState>>(optimizer),
        kind_if<AdamFields<lib::AdamWOptions, lib::AdamWParamState>>(optimizer),
        kind_if<SgdFields>(optimizer), kind_if<RmspropFields>(optimizer),
        kind_if<AdagradFields>(optimizer), kind_if<MuonFields>(optimizer)}) {
    if (kind != nullptr) return *kind;
  }
  fail(quote(path), " is a ", c10::demangle(typeid(optimizer).name()), ", whose state is unknown; ",
       "use Adam, AdamW, SGD, Muon, RMSprop or Adagrad, or list its state in a Stateful");
}

}  // namespace shardkit::state
