PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all fuzz test-model test-gpu check-cuda lint docs bench bench-gpu bench-more bench-generation bench-parallel bench-symbolic ecosystem bytecode

demo: .venv/installed bytecode
	$(BIN)/cotan demo

test: .venv/installed-test bytecode
	$(BIN)/python -m pytest -q -n auto --dist worksteal

test-all: .venv/installed-test bytecode
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m ""

# Random programs against the interpreter and JAX, as in `make fuzz ARGS="--seconds 600"`.
fuzz: .venv/installed-test bytecode
	JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1 OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# DistilGPT2 against Hugging Face Transformers. It downloads the model and PyTorch.
test-model: .venv/installed-transformers bytecode
	$(BIN)/python -m pytest -q -s tests/toolkit/real_model.py

# With OFFLINE=1, the two targets for a GPU install nothing, and use the packages that $(PYTHON) has.
GPU_PYTHON := $(if $(OFFLINE),PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON),$(BIN)/python)

test-gpu: $(if $(OFFLINE),,.venv/installed-test .venv/installed-cuda bytecode)
	COTAN_TEST_GPU=1 $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 8 -m "" tests/cuda $(ARGS)

# Our calls of NVIDIA's libraries against their headers. It needs a C++ compiler, but no GPU.
check-cuda: .venv/installed-check-cuda
	$(BIN)/python tests/cuda/against_vendor.py

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench bench-more bench-generation ecosystem: export JAX_PLATFORMS = cpu

bench-gpu: $(if $(OFFLINE),,.venv/installed-$(if $(findstring --simulated,$(ARGS)),test,bench-gpu) bytecode)
	$(GPU_PYTHON) bench/gpu.py $(ARGS)

bench: .venv/installed-test bytecode
	$(BIN)/python bench/compare.py $(ARGS)

bench-more: .venv/installed-test bytecode
	$(BIN)/python bench/compare.py --suite more_workloads compiled $(ARGS)

bench-parallel: .venv/installed-test bytecode
	$(BIN)/python bench/parallel.py $(ARGS)

bench-symbolic: .venv/installed-test bytecode
	$(BIN)/python bench/symbolic.py $(ARGS)

bench-generation: .venv/installed-transformers bytecode
	$(BIN)/python bench/generation.py $(ARGS)

# A sample of each library's own tests. The known failures must not stop the next library.
ecosystem: .venv/installed-test bytecode
	-$(BIN)/python tools/suites.py optax --score --every 10 --offset 1
	-$(BIN)/python tools/suites.py chex --score
	-$(BIN)/python tools/suites.py flax --score --every 8 --offset 2
	-$(BIN)/python tools/suites.py blackjax --score --every 20 --offset 2
	-$(BIN)/python tools/suites.py numpyro --score --every 60 --offset 5
	-$(BIN)/python tools/suites.py optax --devices 8
	-$(BIN)/python tools/suites.py chex --devices 4
	-$(BIN)/python tools/suites.py flax --devices 4
	-$(BIN)/python tools/suites.py blackjax --devices 2
	-$(BIN)/python tools/suites.py numpyro --devices 2
	$(BIN)/python tools/time_examples.py

# An installed wheel has its bytecode compiled; this gives the checkout the same start-up time.
bytecode: $(BIN)/python
	@$(BIN)/python -m compileall -q cotan

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	@touch $@
