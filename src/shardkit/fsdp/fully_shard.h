#pragma once

#include <torch/nn/pimpl.h>

#include <array>
#include <concepts>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardkit/fsdp/sharded_module.h"
#include "shardkit/fsdp/tensor_walk.h"

namespace shardkit {
namespace fsdp {

/// Runs functions of a module of type Impl with its unit gathered.
template <typename Impl>
class Invoker : public ShardedModuleBase {
 public:
  Invoker(std::shared_ptr<Impl> module, const Mesh& mesh, const ShardOptions& options)
      : ShardedModuleBase(std::move(module), mesh, options) {}

  /// The wrapped module. Its weights can be used only inside a call, or after `unshard`.
  Impl& module() const { return static_cast<Impl&>(*inner()); }

  /// Calls `function(module(), args...)` as forward is called: `invoke(&GptImpl::encode, tokens)`.
  template <typename Function, typename... Args>
  auto invoke(Function&& function, Args&&... args) {
    return invoke_indexed(std::index_sequence_for<Args...>(), function,
                          std::forward<Args>(args)...);
  }

 private:
  /// Whether argument `kAt` holds tensors, and `Function` needs the caller's own, as it does if it
  /// takes a reference that is not const.
  template <size_t kAt, typename Function, typename... Args, size_t... kAll>
  static constexpr bool is_written_to(std::index_sequence<kAll...> /*all*/) {
    if constexpr (kIsCastable<
                      std::remove_cvref_t<std::tuple_element_t<kAt, std::tuple<Args...>>>>) {
      return !std::is_invocable_v<
          Function, Impl&, std::conditional_t<kAll == kAt, std::remove_cvref_t<Args>, Args>...>;
    } else {
      return false;
    }
  }

  template <size_t... kAt, typename Function, typename... Args>
  auto invoke_indexed(std::index_sequence<kAt...> /*all*/, Function& function, Args&&... args) {
    constexpr std::array<bool, sizeof...(Args)> kWritten = {
        is_written_to<kAt, Function&, Args&&...>(std::index_sequence_for<Args...>())...};
    Scope scope(*this);
    const auto run = [&] {
      const std::optional<at::ScalarType> dtype = precision().param_dtype;
      if (!dtype || !precision().cast_forward_inputs) {
        return std::invoke(function, module(), std::forward<Args>(args)...);
      }
      return std::invoke(function, module(),
                         cast_input<kWritten[kAt]>(std::forward<Args>(args), *dtype)...);
    };
    // Backward may come in through what was written to an argument, too.
    std::vector<at::Tensor> outputs;
    const auto add_output = [&](const at::Tensor& tensor) { outputs.push_back(tensor); };
    if constexpr (std::is_void_v<decltype(run())>) {
      run();
      (visit_if_writable(args, add_output), ...);
      scope.finish(std::move(outputs), /*may_hide_more=*/true);
    } else {
      auto result = run();
      if (precision().output_dtype) cast_floating(result, *precision().output_dtype);
      const bool seen_all = walk_tensors(result, add_output);
      (visit_if_writable(args, add_output), ...);
      scope.finish(std::move(outputs), !seen_all);
      return result;
    }
  }

  template <typename Arg, typename Visit>
  static void visit_if_writable(Arg& arg, const Visit& visit) {
    if constexpr (kIsCastable<Arg>) walk_tensors(arg, visit);
  }

  /// Only a copy is cast, so the caller's own tensors are never replaced.
  template <bool kWritten, typename Arg>
  static decltype(auto) cast_input(Arg&& arg, at::ScalarType dtype) {
    using Plain = std::remove_cvref_t<Arg>;
    if constexpr (kIsCastable<Plain> && !kWritten) {
      Plain copy = std::forward<Arg>(arg);
      cast_floating(copy, dtype);
      return copy;
    } else {
      return std::forward<Arg>(arg);
    }
  }
};

/// Gives the wrapper a `forward` that is no template, which Sequential and AnyModule need.
template <typename Impl, typename Result, typename... Args>
class Forwarder : public Invoker<Impl> {
 public:
  using Invoker<Impl>::Invoker;

  std::remove_cvref_t<Result> forward(Args... args) {
    return this->invoke(
        [](Impl& module, Args... cast) { return module.forward(std::forward<Args>(cast)...); },
        std::forward<Args>(args)...);
  }
};

template <typename Impl, typename Class, typename Result, typename... Args>
Forwarder<Impl, Result, Args...>* forwarder_for(Result (Class::*)(Args...));
template <typename Impl, typename Class, typename Result, typename... Args>
Forwarder<Impl, Result, Args...>* forwarder_for(Result (Class::*)(Args...) const);

template <typename Impl>
auto* choose_wrapper() {
  constexpr auto kTakesTensor = requires(Impl& module, at::Tensor input) {
    { module.forward(input) } -> std::same_as<at::Tensor>;
  };
  if constexpr (requires { forwarder_for<Impl>(&Impl::forward); }) {
    return decltype(forwarder_for<Impl>(&Impl::forward)){};
  } else if constexpr (kTakesTensor) {  // Sequential's forward is a template.
    return static_cast<Forwarder<Impl, at::Tensor, at::Tensor>*>(nullptr);
  } else {
    return static_cast<Invoker<Impl>*>(nullptr);
  }
}

template <typename Impl>
using WrapperBase = std::remove_pointer_t<decltype(choose_wrapper<Impl>())>;

}  // namespace fsdp

/// A sharded module of type Impl. Its `forward` has Impl's signature.
template <typename Impl>
class ShardedModule final : public fsdp::WrapperBase<Impl> {
 public:
  ShardedModule(std::shared_ptr<Impl> module, const Mesh& mesh, const ShardOptions& options)
      : fsdp::WrapperBase<Impl>(std::move(module), mesh, options) {}

  /// An independent sharded copy, if Impl is Cloneable. Every rank must call it.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override {
    auto copy = this->clone_with([](const auto& inner, const Mesh& mesh,
                                    const ShardOptions& options) {
      return std::make_shared<ShardedModule>(std::dynamic_pointer_cast<Impl>(inner), mesh, options);
    });
    if (device) copy->to(*device);
    return copy;
  }
};

namespace fsdp {

template <typename Impl>
class Holder : public torch::nn::ModuleHolder<ShardedModule<Impl>> {
 public:
  // Implicit, as in every module holder.
  Holder(std::nullptr_t) : torch::nn::ModuleHolder<ShardedModule<Impl>>(nullptr) {}
  Holder(std::shared_ptr<ShardedModule<Impl>> module)
      : torch::nn::ModuleHolder<ShardedModule<Impl>>(std::move(module)) {}

  /// Forward, with its default arguments and overloads.
  template <typename... Args>
  auto operator()(Args&&... args) {
    return this->get()->invoke(
        [](Impl& module,
           auto&&... cast) -> decltype(module.forward(std::forward<decltype(cast)>(cast)...)) {
          return module.forward(std::forward<decltype(cast)>(cast)...);
        },
        std::forward<Args>(args)...);
  }

  [[nodiscard]] Shards parameters() const { return this->get()->parameters(); }
};

template <typename Module>
struct Contained {
  using type = Module;
};
template <typename Module>
  requires requires { typename Module::ContainedType; }
struct Contained<Module> {
  using type = typename Module::ContainedType;
};

}  // namespace fsdp

/// What `fully_shard` returns: a module holder. `Sharded<Block>` is `Sharded<BlockImpl>`.
template <typename Module>
using Sharded = fsdp::Holder<typename fsdp::Contained<Module>::type>;

/// Shards the parameters of `module` that no unit inside it has taken, as one unit, and frees the
/// rest of them. Register and call the result in the module's place. Every rank must call it, with
/// the same model; if the models differ, all throw.
template <std::derived_from<torch::nn::Module> Impl>
[[nodiscard]] fsdp::Holder<Impl> fully_shard(std::shared_ptr<Impl> module, const Mesh& mesh,
                                             const ShardOptions& options = {}) {
  return std::make_shared<ShardedModule<Impl>>(std::move(module), mesh, options);
}

template <typename Impl>
[[nodiscard]] fsdp::Holder<Impl> fully_shard(const torch::nn::ModuleHolder<Impl>& module,
                                             const Mesh& mesh, const ShardOptions& options = {}) {
  return fully_shard(module.ptr(), mesh, options);
}

}  // namespace shardkit
