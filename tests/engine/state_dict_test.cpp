#include "checkpoint_fixture.h"

namespace shardkit::checkpoint {
namespace {

class StateDicts : public Checkpoint {};

TEST_F(StateDicts, StateDictsRoundTripInEveryForm) {
  for (const MakeOptimizer& make : every_optimizer()) {
    for (const int form : {0, 1, 2, 3, 6, 7}) {
      const state::StateDictOptions as{.full_state_dict = (form & 2) != 0,
                                       .cpu_offload = (form & 4) != 0,
                                       .broadcast_from_rank0 = (form & 4) != 0,
                                       .flatten_optimizer_state_dict = (form & 1) != 0};
      Rows model(&mesh, 0.3), copy(&mesh, 0.9);
      const auto optimizer = make(model, 0.01), fresh = make(copy, 0.5);
      model.train_with(*optimizer, 2);
      model.history = {4.0};
      state::set_state_dict(copy, *fresh, state::get_state_dict(model, *optimizer, as), as);
      EXPECT_EQ(fresh->state().size(), optimizer->state().size());
      EXPECT_EQ(copy.history, model.history);
      model.train_with(*optimizer, 2);
      copy.train_with(*fresh, 2);
      expect_same_weights(model, copy);
    }
  }
}

TEST_F(StateDicts, AFreshOptimizersDictIsFilledWithoutAStep) {
  for (const bool flat : {false, true}) {
    Rows model(&mesh, 0.3), copy(&mesh, 0.9);
    torch::optim::AdamW optimizer(model.parameters()), fresh(copy.parameters());
    model.train_with(optimizer, 2);
    const state::StateDicts saved =
        state::get_state_dict(model, optimizer, {.flatten_optimizer_state_dict = flat});
    EXPECT_THAT(saved.model.keys(), ElementsAre("unused", "count", "_extra_state",
                                                "outer.inner.weight", "outer.inner.tiny"));
    save({{"model", saved.model}, {"optimizer", saved.optimizer}}, path, options);

    state::StateDicts dicts =
        state::get_state_dict(copy, fresh, {.flatten_optimizer_state_dict = flat});
    EXPECT_TRUE(fresh.state().empty());
    load({{"model", dicts.model}, {"optimizer", dicts.optimizer}}, path, options);
    state::set_state_dict(copy, fresh, dicts);
    model.train_with(optimizer, 2);
    copy.train_with(fresh, 2);
    expect_same_weights(model, copy);
  }
}

TEST_F(StateDicts, AFullStateDictOnRank0IsLoadedThereAlone) {
  state::StateDictOptions as{.full_state_dict = true, .cpu_offload = true};
  Rows model(&mesh, 0.3), copy(&mesh, 0.9);
  torch::optim::AdamW optimizer(model.parameters()), fresh(copy.parameters());
  model.train_with(optimizer, 2);
  save({{"model", model}, {"optimizer", optimizer}}, path);
  state::StateDicts dicts = state::get_state_dict(copy, fresh, as);
  load({{"model", dicts.model}, {"optimizer", dicts.optimizer}}, path, options);
  if (mesh.rank() > 0) {
    EXPECT_TRUE(dicts.model.tensors.empty() && dicts.optimizer.tensors.empty());
    EXPECT_THAT([&] { state::set_state_dict(copy, fresh, dicts, {.strict = false}); },
                throws_with("broadcast_from_rank0"));
  }
  as.broadcast_from_rank0 = true;
  state::set_state_dict(copy, fresh, dicts, as);
  model.train_with(optimizer, 2);
  copy.train_with(fresh, 2);
  expect_same_weights(model, copy);
}

TEST_F(StateDicts, SettersAreStrictUnlessToldOtherwise) {
  Rows model(&mesh, 0.3);
  model.tiny.requires_grad_(false);
  StateDict dict = state::get_model_state_dict(model, {.ignore_frozen_params = true});
  dict.tree.as_dict().set("stray", 1);
  EXPECT_THAT([&] { state::set_model_state_dict(model, dict); },
              throws_with("outer.inner.tiny", "stray"));
  const state::IncompatibleKeys keys = state::set_model_state_dict(model, dict, {.strict = false});
  EXPECT_THAT(keys.missing_keys, ElementsAre("outer.inner.tiny"));
  EXPECT_THAT(keys.unexpected_keys, ElementsAre("stray"));
}

TEST_F(StateDicts, ALoadFollowsEditsToAStateDict) {
  save(Rows(&mesh, 0.3), path, options);
  Rows model(&mesh, 0.7);
  StateDict dict = state::get_model_state_dict(model);
  dict.tree.as_dict().erase("unused");
  load(dict, path, options);
  EXPECT_TRUE(model.weight.equal(Rows(&mesh, 0.3).weight));
  EXPECT_TRUE(model.unused.equal(Rows(&mesh, 0.7).unused));
}

TEST_F(StateDicts, AnOptimizersStateMayBeKeyedByPosition) {
  Rows model(&mesh, 0.3);
  torch::optim::Adam optimizer(std::vector{model.tiny, model.weight});
  model.train_with(optimizer, 2);
  StateDict dict = state::get_optimizer_state_dict(model, optimizer);
  format::Dict& root = dict.tree.as_dict();
  format::Dict by_position;
  for (const auto& [name, fields] : root.at("state").as_dict())
    by_position.set(std::ssize(by_position), fields);
  root.set("state", by_position);
  root.find("param_groups")->items()[0].as_dict().set("params", format::Value::list({0, 1}));
  save({{"optimizer", dict}}, path, options);

  Rows resumed(&mesh, 0.7);
  state::set_model_state_dict(resumed, state::get_model_state_dict(model));
  torch::optim::Adam fresh(std::vector{resumed.tiny, resumed.weight});
  StateDict wanted = state::get_optimizer_state_dict(resumed, fresh);
  load({{"optimizer", wanted}}, path, options);
  state::set_optimizer_state_dict(resumed, fresh, wanted);
  model.train_with(optimizer, 2);
  resumed.train_with(fresh, 2);
  expect_same_weights(model, resumed);
}

TEST_F(StateDicts, ASetterThatAModuleRefusesChangesNothing) {
  struct Picky : Rows {
    using Rows::Rows;
    void after_load() override {
      if (refuses && !history.empty()) fail("no history, please");
    }
    bool refuses = false;
  };
  Rows given(nullptr, 0.3);
  torch::optim::Adam optimizer(given.parameters(), 0.1);
  given.train_with(optimizer, 2);
  given.history = {4.0};
  const state::StateDicts dicts = state::get_state_dict(given, optimizer, {.mesh = mesh});
  for (const bool broadcast : {false, true}) {
    Picky model(&mesh, 0.9);
    Rows untouched(&mesh, 0.9);
    torch::optim::Adam stepped(model.parameters(), 0.2), reference(untouched.parameters(), 0.2);
    model.train_with(stepped, 1);
    untouched.train_with(reference, 1);
    model.refuses = !broadcast || mesh.rank() == mesh.size() - 1;
    EXPECT_THAT([&] { set_state_dict(model, stepped, dicts, {.broadcast_from_rank0 = broadcast}); },
                throws_with("no history"));
    EXPECT_THAT(model.history, ElementsAre());
    model.train_with(stepped, 2);
    untouched.train_with(reference, 2);
    expect_same_weights(model, untouched);
  }
}

TEST_F(StateDicts, EachRankTakesItsOwnKeysFromABroadcast) {
  const auto values = [](int rank) { return at::arange(1'100'000.0) + rank; };  // Over one slab.
  torch::nn::Module all, stage;
  for (int rank = 0; rank < mesh.size(); ++rank)
    all.register_parameter(concat("stage", rank), values(rank));
  const at::Tensor own =
      stage.register_parameter(concat("stage", mesh.rank()), at::zeros_like(values(0)));
  state::set_model_state_dict(stage, state::get_model_state_dict(all),
                              {.strict = false, .broadcast_from_rank0 = true, .mesh = mesh});
  EXPECT_TRUE(own.equal(values(mesh.rank())));
}

TEST_F(StateDicts, WhatWouldBeLostIsRefused) {
  struct Extended : torch::optim::AdamParamState {};
  Rows model(&mesh, 0.3);
  torch::optim::Adam optimizer(model.parameters());
  optimizer.state()[model.weight.unsafeGetTensorImpl()] = std::make_unique<Extended>();
  EXPECT_THAT([&] { state::get_optimizer_state_dict(model, optimizer); },
              throws_with("Extended", "Stateful"));

  torch::nn::Module empty;
  empty.register_parameter("unused", at::empty({5}, at::kMeta));
  const StateDict whole = state::get_model_state_dict(Rows(nullptr, 0.3));
  EXPECT_THAT([&] { state::set_model_state_dict(empty, whole, {.strict = false}); },
              throws_with("unused", "meta"));
}

}  // namespace
}  // namespace shardkit::checkpoint
