# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CORE := $(shell find runtime/core -type f)
MLIR_LIBS = $$($(BIN)/python -c 'import torch_mlir._mlir_libs as libs; print(*libs.__path__)')

.PHONY: install demo test test-models test-ptx test-long fuzz lint bench gpu-bundle clean

install: $(INSTALLED)

# The MLIR bindings ship no types, so stubs are generated beside them, where mypy and editors look.
# They make `ir.Value` generic in its type, which gets a default, so that it need not be spelt each time.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(CORE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch scikit-build-core nanobind
	$(BIN)/pip install --quiet -c constraints.txt --no-build-isolation -e '.[dev]'
	$(BIN)/python -m nanobind.stubgen --quiet --recursive -P -m torch_mlir._mlir_libs._mlir -O $(MLIR_LIBS)
	sed -i 's/^_T = TypeVar(.*/from typing import Any\n_T = TypeVar("_T", bound=Type, default=Any)/' $(MLIR_LIBS)/_mlir/ir.pyi
	touch $@

demo: $(INSTALLED)
	$(BIN)/ssc examples/spotter/spotter.ss -o build/spotter.ssx
	$(BIN)/python examples/spotter/demo.py build/spotter.ssx

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto

# Downloads the published weights, about 1.2 GB.
test-models: $(INSTALLED)
	$(BIN)/pytest -q tests/models/published.py

# Runs the compiled PTX on the CPU, where `make test` runs the kernels' source.
test-ptx: ARCH ?= sm_90
test-ptx: $(INSTALLED)
	$(BIN)/pytest -q -n auto --ptx $(ARCH) tests/language tests/cuda/test_plans.py

# Compares the backends on generated programs, and shrinks each that fails. SEED is the first program's.
fuzz: MINUTES ?= 10
fuzz: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m generator.fuzz --minutes $(MINUTES) $(SEED:%=--seed %)

# The other properties, on many more cases than `make test` gives them.
test-long: $(INSTALLED)
	SHAPESCRIPT_FUZZ=long $(BIN)/pytest -q -n auto tests/properties

# The last step downloads the published weights.
bench: $(INSTALLED)
	$(BIN)/pytest -q bench --benchmark-json build/bench.json
	$(BIN)/python bench/report.py build/bench.json
	$(BIN)/python bench/costs.py
	$(BIN)/python bench/training.py
	$(BIN)/python bench/tools.py
	$(BIN)/python bench/pretrained.py

gpu-bundle: $(INSTALLED)
	rm -rf build/gpu-bundle
	$(BIN)/python bench/gpu/bundle.py build/gpu-bundle $(ARCH:%=--arch %)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CORE) tests/*/*.cpp

clean:
	rm -rf build .venv
