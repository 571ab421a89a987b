#include "checkpoint_fixture.h"
#include "shardkit/checkpoint/arena.h"
#include "shardkit/checkpoint/saver.h"

namespace shardkit::checkpoint {
namespace {

TEST_F(Checkpoint, AResumedRunEqualsTheUnbrokenOne) {
  for (const MakeOptimizer& make : every_optimizer()) {
    Rows model(&mesh, 0.3), resumed(&mesh, 0.9), plain(nullptr, 0.5);
    const auto optimizer = make(model, 0.01), fresh = make(resumed, 0.5), whole = make(plain, 0.5);
    model.train_with(*optimizer, 3);
    model.history = {1.5, 2.5};
    save({{"model", model}, {"optimizer", *optimizer}, {"step", 3}}, path);

    int64_t step = 0;
    load({{"model", resumed}, {"optimizer", *fresh}, {"step", step}}, path);
    load({{"model", plain}, {"optimizer", *whole}}, path, options);
    EXPECT_EQ(step, 3);
    EXPECT_THAT(resumed.history, ElementsAre(1.5, 2.5));
    EXPECT_EQ(fresh->state().size(), optimizer->state().size());
    EXPECT_TRUE(resumed.count.equal(at::full({2}, 0.3 + mesh.rank())));
    EXPECT_TRUE(read(path, {}, options).tensor("model.count").equal(at::full({2}, 0.3)));

    model.train_with(*optimizer, 2);
    resumed.train_with(*fresh, 2);
    expect_same_weights(model, resumed);
    Rows reference(nullptr, 0.3);
    reference.train_with(*make(reference, 0.01), 5);
    plain.train_with(*whole, 2);
    EXPECT_TRUE(plain.weight.allclose(reference.weight));
  }
}

TEST_F(Checkpoint, SnapshotsAndIncrementalStepsResume) {
  Rows model(&mesh, 0.3), resumed(&mesh, 0.9);
  int64_t step = 0;
  const auto on_host = [&](int host) {
    return Manager(path + "/run", mesh,
                   {.background = true, .incremental = true, .local = concat(path, "/", host)});
  };
  Manager manager = on_host(mesh.rank());
  while (step < 5) {
    ++step;
    manager.snapshot({{"model", model}, {"step", step}}, step);
    if (step % 2 == 0) manager.save({{"model", model}, {"step", step}}, step);
  }
  manager.wait();

  Manager again = on_host(mesh.rank() == 1 ? 9 : mesh.rank());
  EXPECT_EQ(again.resume({{"model", resumed}, {"step", step}}), 5);
  expect_same_weights(model, resumed);
  again.clear_snapshots();
  EXPECT_EQ(again.resume({{"model", resumed}, {"step", step}}), 4);
  EXPECT_EQ(again.resumed_from(), again.path(step));
}

TEST_F(Checkpoint, TheDcpFormatLoadsByEitherIndexAndInPart) {
  Rows model(&mesh, 0.3), resumed(&mesh, 0.9), by_dcp(&mesh, 0.9);
  async_save({{"model", model}, {"tokens", mesh.rank()}}, path, {.format = Format::kDcp}).wait();
  int64_t tokens = -1, absent = 5;
  const LoadResult left = load({{"net", resumed}, {"tokens", tokens}, {"absent", absent}}, path,
                               {.strict = false, .rename = rename_by_prefix({{"model", "net"}})});
  EXPECT_EQ(left.missing_keys, std::vector<std::string>{"absent"});
  EXPECT_TRUE(left.unexpected_keys.empty());
  expect_same_weights(model, resumed);
  EXPECT_EQ(tokens, mesh.rank());
  EXPECT_EQ(absent, 5);

  if (mesh.rank() == 0) fs::remove(fs::path(path) / "manifest.json");
  load({{"model", by_dcp}, {"tokens", tokens}}, path);
  expect_same_weights(model, by_dcp);
  EXPECT_EQ(tokens, 0);
}

TEST_F(Checkpoint, AShardedModelLoadsIntoThePlainOneAndResumes) {
  namespace nn = torch::nn;
  const auto make = [&](int seed) {
    torch::manual_seed(seed);
    nn::Sequential layers(nn::Linear(5, 7), nn::Tanh(), nn::Linear(7, 2));
    return fully_shard(layers, mesh);
  };
  const at::Tensor input = at::arange(15.0).view({3, 5}).cos();
  const auto step = [&](auto& model, torch::optim::Optimizer& optimizer) {
    optimizer.zero_grad();
    const at::Tensor loss = model->forward(input).square().sum();
    loss.backward();
    optimizer.step();
    return loss.item<double>();
  };
  auto model = make(1), resumed = make(2);
  nn::Sequential plain(nn::Linear(5, 7), nn::Tanh(), nn::Linear(7, 2));
  optim::AdamW optimizer(model->parameters(), {.lr = 0.1}), fresh(resumed->parameters());
  torch::optim::AdamW stock(plain->parameters());
  step(model, optimizer);
  save({{"model", model}, {"optimizer", optimizer}}, path);
  load({{"model", resumed}, {"optimizer", fresh}}, path);
  load({{"model", plain}, {"optimizer", stock}}, path);
  for (int i = 0; i < 3; ++i) {
    const double loss = step(model, optimizer);
    EXPECT_EQ(step(resumed, fresh), loss);
    EXPECT_NEAR(step(plain, stock), loss, 1e-4);
  }
}

TEST_F(Checkpoint, KeysAreThePlainModelsWhicheverUnitsAreSharded) {
  namespace nn = torch::nn;
  const auto make = [&](int seed, const auto& wrap) {
    torch::manual_seed(seed);
    nn::ModuleList list;
    list->push_back(wrap(nn::Linear(5, 7)));
    list->push_back(nn::Linear(7, 1));
    auto root = std::make_shared<nn::Module>();
    root->register_module("list", list);
    return root;
  };
  const auto sharded = make(1, [&](const nn::Linear& layer) { return fully_shard(layer, mesh); });
  const auto as_it_is = [](const nn::Linear& layer) { return layer; };
  const auto truth = make(1, as_it_is), plain = make(2, as_it_is);
  const StateDict dict = state::get_model_state_dict(*sharded, {.full_state_dict = true});
  EXPECT_EQ(dict.keys(), truth->named_parameters().keys());
  state::set_model_state_dict(*plain, dict);
  for (const auto& item : truth->named_parameters()) {
    EXPECT_TRUE(item.value().equal(plain->named_parameters()[item.key()])) << item.key();
  }
}

TEST_F(Checkpoint, AValueThatOneRankHoldsIsSaved) {
  std::vector<Entry> own{{concat("rank", mesh.rank()), at::full({2}, mesh.rank())}};
  if (mesh.rank() == mesh.size() - 1) own.push_back({"last", "only here"});
  save({{"deep", {{"er", own}}}}, path, options);
  at::Tensor first;
  std::string last;
  load({{"deep", {{"er", {{"rank0", first}, {"last", last}}}}}}, path, options);
  EXPECT_TRUE(first.equal(at::full({2}, 0)));
  EXPECT_EQ(last, "only here");
}

// tests/python/test_across_languages.py runs this, and checks what it saves.
TEST_F(Checkpoint, TakesOverFromPython) {
  const char* folder = std::getenv("SHARDKIT_TEST_HANDOVER");
  if (folder == nullptr) GTEST_SKIP() << "Python's tests provide the checkpoint";
  namespace nn = torch::nn;
  const auto take_over = [&]<typename Optimizer>(std::string_view name, bool bias) {
    auto model =
        fully_shard(nn::Sequential(nn::Linear(nn::LinearOptions(5, 7).bias(bias)), nn::Tanh(),
                                   nn::Linear(nn::LinearOptions(7, 2).bias(bias))),
                    mesh);
    Optimizer optimizer(model->parameters());
    int64_t step = 0;
    const State run{{"model", model}, {"optimizer", optimizer}, {"step", step}};
    load(run, concat(folder, "/python-", name));
    ASSERT_EQ(step, 2);
    for (; step < 4; ++step) {
      optimizer.zero_grad();
      model->forward((at::arange(20.0).view({4, 5}) + step).sin()).square().mean().backward();
      optimizer.step();
    }
    save(run, concat(folder, "/cpp-", name));
  };
  take_over.operator()<optim::AdamW>("AdamW", true);
  take_over.operator()<optim::Muon>("Muon", false);
}

TEST_F(Checkpoint, PlainValuesComeBackAsSaved) {
  using Nested = std::map<int, std::vector<std::pair<std::string, std::optional<double>>>>;
  const Nested nested{{-1, {{"a", 0.1}, {"b", {}}}}, {7, {}}};
  const std::vector<at::Tensor> tensors{at::ones({2}), at::arange(3)};
  at::Generator generator = at::detail::createCPUGenerator(mesh.rank());
  save({{"nested", nested},
        {"big", UINT64_MAX},
        {"more", {{"name", "run"}, {"flag", true}}},
        {"tensors", tensors},
        {"own", PerRank(mesh.rank())},
        {"random", PerRank(generator)}},
       path, options);
  const at::Tensor drawn = at::rand({4}, generator);

  Nested nested_back{{3, {}}};
  uint64_t big = 0;
  std::string name;
  int own = -1;
  std::vector<at::Tensor> tensors_back{at::zeros({9})};
  load({{"nested", nested_back},
        {"big", big},
        {"more", {{"name", name}}},
        {"tensors", tensors_back},
        {"own", PerRank(own)},
        {"random", PerRank(generator)}},
       path, options);
  EXPECT_EQ(nested_back, nested);
  EXPECT_EQ(big, UINT64_MAX);
  EXPECT_EQ(name, "run");
  EXPECT_EQ(own, mesh.rank());
  EXPECT_TRUE(at::rand({4}, generator).equal(drawn));
  ASSERT_EQ(tensors_back.size(), 2);
  EXPECT_TRUE(tensors_back[0].equal(tensors[0]) && tensors_back[1].equal(tensors[1]));
  EXPECT_THAT(read(path, {"big", "more"}, options).keys(), ElementsAre("big", "more"));

  int small = 0;
  EXPECT_THAT([&] { load({{"big", small}}, path, options); }, throws_with("\"big\"", "2147483647"));
  EXPECT_THAT([&] { load({{"big", 5}}, path, options); }, throws_with("temporary"));
}

TEST_F(Checkpoint, EveryMisfitIsListedBeforeAnythingChanges) {
  Rows model(&mesh, 0.3), wider(&mesh, 0.9, 4), untouched(&mesh, 0.9, 4);
  save({{"model", model}}, path);
  int step = 0;
  EXPECT_THAT(
      ([&] { load({{"model", wider}, {"step", step}}, path); }),
      throws_with("\"model.outer.inner.weight\" is [7, 3]", "[7, 4]", "\"step\" is not in"));
  expect_same_weights(wider, untouched);

  torch::optim::Adam adam(model.parameters());
  torch::optim::SGD sgd(model.parameters(), 0.1);
  torch::optim::LBFGS lbfgs(model.parameters());
  save({{"model", model}, {"optimizer", adam}}, path);
  EXPECT_THAT(([&] { load({{"model", model}, {"optimizer", sgd}}, path); }),
              throws_with("another kind"));
  EXPECT_THAT(([&] { save({{"model", model}, {"optimizer", lbfgs}}, path); }),
              throws_with("LBFGS"));
  EXPECT_THAT(([&] { save({{"optimizer", adam}}, path, options); }),
              throws_with("pass the model too"));
}

TEST_F(Checkpoint, StridedTensorsAreStagedAndNarrowingWarns) {
  const at::Tensor saved = at::arange(12.0, at::kDouble).view({3, 4}).t();
  save({{"x", saved}}, path, options);
  const at::Tensor target = at::zeros({3, 4}).t();
  load({{"x", target}}, path, options);
  EXPECT_TRUE(target.equal(saved.to(at::kFloat)));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("float64 to float32 in \"x\"")));
}

TEST_F(Checkpoint, OneRanksFailureReachesAll) {
  const at::Tensor tensor = at::ones({2}, mesh.rank() == mesh.size() - 1 ? at::kMeta : at::kCPU);
  EXPECT_THAT([&] { save({{"x", tensor}}, path, options); },
              throws_with(concat("rank ", mesh.size() - 1), "meta"));
}

TEST_F(Checkpoint, AStateRefersToConstantsToo) {
  int64_t step = 1;
  const State state{{"deep", {{"step", std::as_const(step)}, {"x", at::ones({2})}}}};
  step = 2;
  save(state, path, options);
  const StateDict saved = read(path, {}, options);
  EXPECT_EQ(saved.tree.as_dict().at("deep").as_dict().at("step").as_int(), 2);
  EXPECT_TRUE(saved.tensor("deep.x").equal(at::ones({2})));
}

TEST_F(Checkpoint, AConversionWaitsForTheBackgroundSave) {
  const PendingSave pending = async_save({{"x", at::ones({100'000})}, {"y", 1}}, path, options);
  const std::string copy = concat(root, "/", mesh.rank(), ".pt");
  const ConvertResult result = convert(path, copy, {.include = {"x"}, .dtype = at::kBFloat16});
  EXPECT_TRUE(pending.done());
  EXPECT_EQ(result.format, Format::kTorch);
  EXPECT_EQ(result.bytes, 200'000);
}

TEST(Arena, PinsLittleMoreThanItHolds) {
  std::vector<int64_t> sizes(170, 1000);  // One block would be of 256 KiB.
  sizes.push_back(3);
  Arena arena;
  const std::vector<Arena::Place> places = arena.reserve(sizes, /*pinned=*/false);
  std::map<const void*, int64_t> blocks;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [block, offset] = places[i];
    EXPECT_TRUE(std::has_single_bit(block.nbytes()));
    block.narrow(0, offset, sizes[i]).fill_(static_cast<int64_t>(i));
    blocks[block.data_ptr()] = block.numel();
  }
  int64_t total = 0;
  for (const auto& [address, bytes] : blocks) total += bytes;
  EXPECT_LT(total, 180'000);
  const std::vector<Arena::Place> again = arena.reserve(sizes, /*pinned=*/false);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [block, offset] = again[i];
    EXPECT_TRUE(block.narrow(0, offset, sizes[i]).eq(static_cast<int64_t>(i)).all().item<bool>());
  }
}

TEST_F(Checkpoint, ABackgroundSaveKeepsTheValuesAtTheCall) {
  at::Tensor tensor = at::ones({100'000});
  const PendingSave pending = async_save({{"x", tensor}}, path, options);
  tensor.zero_();
  EXPECT_EQ(mesh.sum(at::ones({})).item<int>(), mesh.size());
  pending.wait();
  EXPECT_TRUE(read(path, {}, options).tensor("x").eq(1).all().item<bool>());

  async_save({{"x", tensor}}, path + "/manifest.json/below", options);
  EXPECT_THAT([&] { save({{"x", tensor}}, path, options); },
              throws_with("background save", "manifest.json"));
  EXPECT_TRUE(finish_saves());
}

TEST_F(Checkpoint, TheManagerKeepsAndResumesTheRightSteps) {
  for (const bool background : {false, true}) {
    Manager manager(concat(root, "/run", background), mesh,
                    {.keep_last = 2,
                     .keep_best = 1,
                     .metric = "loss",
                     .background = background,
                     .catch_sigterm = true,
                     .warn = options.warn});
    at::Tensor tensor = at::zeros({64});
    const State state{{"x", tensor}};
    EXPECT_EQ(manager.resume(state), std::nullopt);
    for (int step = 1; step <= 4; ++step) {
      tensor.fill_(step);
      manager.save(state, step, {{"loss", step}});
      EXPECT_FALSE(manager.save_if_terminated(state, step));
    }
    if (mesh.rank() == mesh.size() - 1) std::raise(SIGTERM);
    EXPECT_TRUE(manager.save_if_terminated(state, 5));
    EXPECT_THAT(manager.steps(), ElementsAre(1, 4, 5));
    EXPECT_EQ(manager.best_step(), 1);

    warnings.clear();
    on_rank_0([&] { flip_a_bit(manager.path(5)); });
    tensor.zero_();
    EXPECT_EQ(manager.resume(state), 4);
    EXPECT_EQ(tensor[0].item<int>(), 4);
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("passed over step 5")));
    on_rank_0([&] {
      flip_a_bit(manager.path(4));
      flip_a_bit(manager.path(1));
    });
    EXPECT_THAT([&] { manager.resume(state); }, throws_with("no step", "intact"));
  }
}

// Run by tests/python/test_cpp_launch.py, since it decides the exit status.
TEST(Launched, DISABLED_AFailedSaveThatNobodyWaitsFor) {
  async_save({{"x", 1}}, "/dev/null/below", {.mesh = Mesh::from_environment()});
}

}  // namespace
}  // namespace shardkit::checkpoint
