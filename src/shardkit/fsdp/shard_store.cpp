#include "shardkit/fsdp/shard_store.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/fsdp/full_tensors.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

/// A shard's first values, if they could be random and a repeat of them would be no design. Models
/// do repeat vectors, the rows of a matrix, and the experts in a stack of matrices.
std::string random_head_of(const at::Tensor& shard) {
  constexpr int64_t kCount = 16;
  if (!shard.is_floating_point() || shard.dim() < 2 || shard.dim() == 3 || shard.size(0) < 2 ||
      shard.numel() < kCount || shard[0].equal(shard[1])) {
    return {};
  }
  const at::Tensor head = shard.reshape(-1).slice(0, 0, kCount).to(at::kCPU, at::kDouble);
  const double* values = head.const_data_ptr<double>();
  if (!head.isfinite().all().item<bool>()) return {};
  if (std::set(values, values + kCount).size() < kCount - 2) return {};
  return tensor::to_bytes(head);
}

/// Norms and biases are sensitive to rounding, and like tiny shards they are few bytes.
bool is_worth_compressing(const comm::ParamSpec& spec) {
  return c10::isFloatingType(spec.dtype) && spec.split.shape().size() >= 2 &&
         spec.split.row_size() >= tensor::kInt8Block;
}

}  // namespace

std::string compression_problem(const Compression& compression,
                                std::span<const at::ScalarType> dtypes) {
  if (!compression.weights && !compression.gradients) return {};
  for (const auto& [name, wanted] :
       {std::pair("weights", compression.weights), {"gradients", compression.gradients}}) {
    if (wanted.value_or(at::kChar) == at::kChar) continue;
    return concat("compression.", name, " is ", tensor::type_name(*wanted),
                  ", but only int8 is served");
  }
  for (const at::ScalarType dtype : dtypes) {
    if (c10::isIntegralType(dtype, /*includeBool=*/true) || dtype == at::kFloat ||
        dtype == at::kBFloat16 || dtype == at::kHalf)
      continue;
    return concat("compression serves float32, bfloat16 and float16, not ",
                  tensor::type_name(dtype));
  }
  return {};
}

void ShardStore::set_params(const ParamList& list) {
  list.rearrange(params_,
                 [&](size_t i) { return std::make_unique<ShardedParam>(list.entries[i].split); });
  binding_ = list.binding;
  for (size_t i = 0; i < size(); ++i) {
    params_[i]->binding = binding_.get();
    params_[i]->index = i;
    params_[i]->name = list.entries[i].name;
  }
  exchange_.reset();
  await_first_pass();
}

void ShardStore::set_name(const std::string& name) {
  name_ = name;
  for (const auto& p : params_) p->full_name = concat(quote(p->name), " of unit ", quote(name_));
}

bool ShardStore::is_on_meta() const {
  return std::ranges::any_of(params_, [](const auto& p) { return p->tensor().is_meta(); });
}

comm::ShardExchange& ShardStore::exchange() const {
  if (!exchange_) fail("unit ", quote(name_), " is still on the meta device");
  return *exchange_;
}

bool ShardStore::has_custom_gather() const {
  return options_.subclasses || binding_->custom_all_gather();
}

bool ShardStore::gathers_locally() const {
  return mesh_.transport->gathers_locally() && !has_custom_gather();
}

bool ShardStore::has_custom_collectives() const {
  return has_custom_gather() || binding_->custom_reduce();
}

comm::CustomContext ShardStore::custom_context() const {
  comm::CustomContext context{mesh_.position, mesh_.device, mesh_.pool};
  for (const auto& param : params_) context.specs.push_back(param->spec);
  return context;
}

std::unique_ptr<comm::Gather> ShardStore::start_gather(comm::GatherFor purpose) const {
  comm::ShardExchange& usual = exchange();
  if (options_.subclasses) return binding_->start_gathering_subclasses();
  const comm::AllGatherRows all_gather = binding_->custom_all_gather();
  if (!all_gather) return usual.start_gather(purpose);
  std::vector<at::Tensor> shards;
  for (const auto& param : params_) shards.push_back(param->values());
  return comm::start_custom_gather(all_gather, custom_context(), std::move(shards));
}

void ShardStore::start_reduce(comm::Reduction reduction) const {
  const comm::ReduceRows reduce = binding_->custom_reduce();
  reduce ? comm::custom_reduce(reduce, custom_context(), std::move(reduction))
         : exchange().start_reduce(std::move(reduction));
}

ShardStore::Changes ShardStore::inspect(std::string& signature) {
  signature += {binding_->custom_all_gather() ? 'g' : '-', binding_->custom_reduce() ? 'r' : '-'};
  if ((options_.compression.weights && has_custom_gather()) ||
      (options_.compression.gradients && binding_->custom_reduce())) {
    fail("unit ", quote(name_),
         " has compression, which cannot serve a custom collective or a communication hook; remove "
         "one of the two");
  }
  outdated_ |= options_.subclasses;  // Their edits cannot be watched.
  bool any_replaced = awaits_first_pass();
  for (const auto& param : params_) {
    signature += static_cast<char>(param->local().scalar_type());
    const bool replaced = !param->has_same_memory();
    if (replaced) check_local(*param);
    const bool edited = replaced || param->may_be_edited();
    if (awaits_first_pass()) param->set_after_sharding |= edited;
    any_replaced |= replaced;
    outdated_ |= any_replaced || edited;
    param->watch();
  }
  return {any_replaced, outdated_};
}

void ShardStore::check_local(const ShardedParam& param) const {
  const std::string& who = param.full_name;
  const at::Tensor& local = param.local();
  if (local.is_meta()) {
    fail(who, " is still on the meta device; call to_empty() and then initialise or load it");
  }
  if (local.key_set().has(c10::DispatchKey::Python)) {
    fail(who, " has become a tensor subclass; convert the model before sharding it");
  }
  if (local.device() != home()) fail(who, " is on ", local.device(), " but must be on ", home());
  const layout::Shape expected = param.split().box(mesh_.position.shard()).sizes;
  if (local.sizes() != at::IntArrayRef(expected)) {
    fail("the shard of ", who, " is ", local.sizes(), " but must be ", layout::to_string(expected));
  }
}

void ShardStore::update_specs() {
  bool changed = !exchange_;
  std::string formats = "formats";
  for (const auto& param : params_) {
    const tensor::DimOrder before = param->order();
    param->update_order();
    binding_->restore_hooks(param->index);
    changed |= param->order() != before || param->tensor().scalar_type() != param->spec.dtype;
    for (const int64_t dim : param->order().dims()) formats += concat(' ', dim);
    formats += ',';
  }
  if (changed && !mesh_.channel->all_equal("fully_shard", formats)) {
    fail("ranks differ in the memory formats of the parameters of unit ", quote(name_));
  }
  if (changed) allocate();
}

void ShardStore::adopt() {
  for (const auto& param : params_) {
    take_memory(*param);
    // Every rank has a copy of a scalar, and ranks may have been seeded differently.
    if (param->split().is_scalar()) copy_from_first_rank(*mesh_.channel, param->values());
  }
  if (mesh_.position.replicas > 1 && !options_.subclasses) exchange_->copy_first_replica();
  for (const auto& param : params_) param->watch();
  state_ = State::kInUse;
}

void ShardStore::take_memory(ShardedParam& param) {
  param.take_memory(options_.pin_memory && home() != mesh_.device);
  exchange_->set_shard(param.index, param.values());
}

void ShardStore::compress(comm::ParamSpec& spec) const {
  const std::string problem = compression_problem(
      options_.compression, {{spec.dtype, spec.compute_dtype, spec.reduce_dtype}});
  if (!problem.empty()) fail("unit ", quote(name_), ": ", problem);
  if (!is_worth_compressing(spec)) return;
  spec.int8_weights = options_.compression.weights && mesh_.position.shards > 1;
  spec.int8_gradients = options_.compression.gradients && mesh_.position.size() > 1;
  if (spec.int8_gradients) spec.reduce_dtype = at::kFloat;
}

void ShardStore::allocate() {
  comm::ExchangeSpec spec{.home = home(), .keep_across = options_.keep_across};
  for (const auto& param : params_) {
    const at::ScalarType dtype = param->tensor().scalar_type();
    const bool cast = c10::isFloatingType(dtype);
    const at::ScalarType compute = cast ? options_.param_dtype.value_or(dtype) : dtype;
    param->spec = {
        param->order().to_memory(param->split()), dtype, compute,
        cast ? options_.reduce_dtype.value_or(options_.reduce_in_own_dtype ? dtype : compute)
             : dtype};
    compress(param->spec);
    spec.params.push_back(param->spec);
  }
  exchange_ = mesh_.transport->allocate(std::move(spec), mesh_.pool);
}

void ShardStore::check_shards_differ(bool drawn) const {
  if (mesh_.position.shards == 1) return;
  WireWriter heads;
  for (size_t i = 0; drawn && mesh_.position.rank < 2 && i < size(); ++i) {
    heads.put_bytes(params_[i]->set_after_sharding ? random_head_of(params_[i]->values()) : "");
  }
  mesh_.channel->combine("fully_shard", heads.take(), [&](auto lower, auto higher) {
    WireReader a(lower);
    WireReader b(higher);
    for (size_t i = 0; !a.done() && !b.done(); ++i) {
      if (const auto head = a.get_bytes(); b.get_bytes() != head || head.empty()) continue;
      fail("ranks 0 and 1 drew the same random numbers into their shards of ",
           params_[i]->full_name,
           ". Give each rank a seed of its own while it initialises shards, or initialise before "
           "sharding. If the rows are meant to repeat, call the model again");
    }
    return std::string();
  });
}

void ShardStore::publish() {
  if (!gathers_locally()) return;
  for (size_t i = 0; i < size(); ++i) exchange().publish(i);
}

void ShardStore::watch_memory(bool watch) {
  for (const auto& param : params_) {
    watch ? param->edit_watch().watch_memory() : param->edit_watch().stop_watching_memory();
  }
}

bool ShardStore::may_be_edited() const {
  return std::ranges::any_of(params_, &ShardedParam::may_be_edited);
}

bool ShardStore::was_edited() const {
  return std::ranges::any_of(params_,
                             [](auto& p) { return p->was_edited() || p->is_unpublished(); });
}

bool ShardStore::was_aliased() const {
  return std::ranges::any_of(params_, [](const auto& p) { return p->edit_watch().saw_alias(); });
}

void ShardStore::take_edits() {
  for (const auto& param : params_) {
    if (!param->has_same_memory()) {
      check_local(*param);
      if (param->local().scalar_type() != param->spec.dtype) {
        fail(param->full_name, " was given another dtype inside a forward; do that between steps");
      }
      take_memory(*param);
    }
    param->watch();
  }
  publish();
  watch_memory(true);
}

}  // namespace shardkit::fsdp
