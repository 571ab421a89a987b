# Every target does its own set-up. The work is in scripts/.
.PHONY: build demo test test-trainers bench test-other-torches test-gpu bench-gpu offline lint format sanitize \
	sanitize-engine fuzz clean help
.NOTPARALLEL:

PY := .venv/bin/python
SECONDS ?= 60
# The recipe reads TEXT from the environment, so that no character in it means anything to make or sh.
override TEXT := $(value TEXT)
export TEXT

build: ## Build the library, the Python package and .venv/bin/shardkit
	@scripts/setup.sh system python s3
	@scripts/build.sh release
	@scripts/link_into_venv.sh

demo: ## Train on 2 ranks, save, resume on 3 and sample; TEXT=file picks the text
	@scripts/setup.sh system libtorch
	@scripts/build.sh release shardkit_cli train_gpt
	@examples/demo.sh "$$TEXT"

test: build ## Run the C++ and Python tests
	@scripts/setup.sh network minio
	@scripts/build.sh release tests
	ctest --preset release
	$(PY) -m pytest tests

test-trainers: build ## Run every case of every trainer; `make test` runs one of each
	SHARDKIT_ALL_TRAINERS=1 $(PY) -m pytest tests/trainers

test-other-torches: ## Run the main job on the oldest and the newest torch, each in its own venv
	@scripts/setup.sh system oldest newest
	@echo oldest newest | xargs -n 1 -P "$$(scripts/jobs.sh)" scripts/other_torch.sh

bench: build ## Measure against PyTorch and DeepSpeed
	@scripts/setup.sh network minio bench
	$(PY) benchmarks/run.py

test-gpu: ## Run the GPU tests with the torch of PYTHON; installs nothing
	@scripts/gpu.sh test

bench-gpu: ## Time a step of a billion parameters beside FSDP2, on one GPU or two; installs nothing
	@scripts/gpu.sh bench

offline: ## Copy the C++ libraries into .offline, for those two on a machine with no network
	@scripts/setup.sh system
	@scripts/offline.sh

lint: ## Check formatting, layering, types and likely bugs
	@scripts/setup.sh system python linters s3
	@scripts/lint.sh

format: ## Format all code
	@scripts/setup.sh linters
	@scripts/format.sh

sanitize: ## Run the torch-free tests under ASan with UBSan and under TSan; replay the fuzzers' inputs
	@scripts/setup.sh system
	@scripts/sanitize.sh asan tsan

sanitize-engine: ## Run the C++ front's tests under ASan with UBSan
	@scripts/setup.sh system libtorch
	@scripts/sanitize.sh asan-engine

fuzz: ## Run each parser's fuzzer for SECONDS=60; FUZZERS="pickle zip" picks some
	@scripts/setup.sh system clang
	@scripts/fuzz.sh "$(SECONDS)" $(FUZZERS)

clean: ## Remove what was built, and keep .venv
	rm -rf build python/shardkit/*.so python/shardkit/_built_for.txt .venv/bin/shardkit

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20
