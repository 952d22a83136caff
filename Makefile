# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CORE := $(shell find runtime/core -type f)
MLIR_LIBS = $$($(BIN)/python -c 'import torch_mlir._mlir_libs as libs; print(*libs.__path__)')
# The tests start many processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo demo-c test test-c test-arm test-stablehlo test-models test-operators test-ptx test-long fuzz lint bench gpu-bundle clean

install: $(INSTALLED)

# The MLIR bindings ship no types, so stubs are generated beside them, where mypy and editors look.
# They make `ir.Value` generic in its type, which gets a default, so that it need not be spelt each time.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(CORE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt torch scikit-build-core nanobind
	$(BIN)/pip install --quiet --no-compile -c constraints.txt --no-build-isolation -e '.[dev]'
	$(BIN)/python -m nanobind.stubgen --quiet --recursive -P -m torch_mlir._mlir_libs._mlir -O $(MLIR_LIBS)
	sed -i 's/^_T = TypeVar(.*/from typing import Any\n_T = TypeVar("_T", bound=Type, default=Any)/' $(MLIR_LIBS)/_mlir/ir.pyi
	touch $@

demo: $(INSTALLED)
	$(BIN)/ssc examples/spotter/spotter.ss -o build/spotter.ssx
	$(BIN)/python examples/spotter/demo.py build/spotter.ssx

# Trains the spotter, builds it into a C program, and has that classify an image of each shape. It needs CMake.
demo-c: $(INSTALLED)
	cmake -S examples/spotter -B build/classify -DSSC=$(abspath $(BIN)/ssc) -DPYTHON=$(abspath $(BIN)/python)
	cmake --build build/classify
	cd build/classify && ctest --output-on-failure && ./classify weights.safetensors *.pgm

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto

# Downloads the published weights, about 1.8 GB.
test-models: $(INSTALLED)
	$(BIN)/pytest -q tests/models/published.py tests/importer/published.py

# Runs PyTorch's samples of every operator through torch.compile, and writes docs/operators.md. SAMPLES limits each to so many.
test-operators: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m operator_samples $(SAMPLES:%=--samples %) --table docs/operators.md

# Runs the compiled PTX on the CPU, where `make test` runs the kernels' source.
test-ptx: ARCH ?= sm_90
test-ptx: $(INSTALLED)
	$(BIN)/pytest -q -n auto --ptx $(ARCH) tests/language tests/cuda/test_plans.py

# Runs the longer tests of C libraries, CUDA calls included, and then the language's tests through them.
THROUGH_C := tests/language tests/lowering/test_kernels.py -k 'not interpreter and not torch and not number_of_kernels and not x86-64-v'
test-c: $(INSTALLED)
	$(BIN)/pytest -q tests/c_library/on_cpu.py tests/c_library/on_cuda.py
	$(BIN)/pytest -q -n auto --c-library x86-64 $(THROUGH_C)

# The same on an emulated Arm CPU. It needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-arm: $(INSTALLED)
	$(BIN)/pytest -q tests/c_library/on_arm.py
	$(BIN)/pytest -q -n auto --c-library aarch64 $(THROUGH_C)

# Runs the language's tests, generated programs and GPT-2 on XLA, and the spotter on IREE too. It downloads GPT-2.
# JAX cannot be used after a `fork`, and XLA flushes to zero the subnormal floats that the last three tests hold.
ON_XLA := not interpreter and not torch] and not torch- and not fork and not right_at_the_edges and not powers_at_the_edges and not angles
test-stablehlo: $(INSTALLED)
	$(BIN)/pip install --quiet -c constraints.txt --no-build-isolation -e '.[dev,iree]'
	$(BIN)/pytest -q -n auto --xla tests/language -k '$(ON_XLA)'
	$(BIN)/pytest -q -n auto tests/stablehlo/long.py

# Compares the backends on generated programs, and shrinks each that fails. SEED is the first program's.
fuzz: MINUTES ?= 10
fuzz: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m generator.fuzz --minutes $(MINUTES) $(SEED:%=--seed %)

# Every test, with those that are marked as long, the properties on many more cases, and a compiled model in two processes.
test-long: $(INSTALLED)
	SHAPESCRIPT_FUZZ=long $(BIN)/pytest -q -n auto tests
	$(BIN)/pytest -q tests/importer/distributed.py

# It downloads the published weights.
bench: $(INSTALLED)
	$(BIN)/pytest -q bench --benchmark-json build/bench.json
	$(BIN)/python bench/report.py build/bench.json
	$(BIN)/python bench/costs.py
	$(BIN)/python bench/training.py
	$(BIN)/python bench/gpt_step.py
	$(BIN)/python bench/layers.py
	$(BIN)/python bench/products.py
	$(BIN)/python bench/deployed.py
	$(BIN)/python bench/tools.py
	$(BIN)/python bench/c_call.py
	$(BIN)/python bench/pretrained.py
	$(BIN)/python bench/quantised.py
	$(BIN)/python bench/profiler.py build/profile.html

gpu-bundle: $(INSTALLED)
	rm -rf build/gpu-bundle
	$(BIN)/python bench/gpu/bundle.py build/gpu-bundle $(ARCH:%=--arch %)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CORE) tests/*/*.cpp tests/*/*.c examples/*/*.c bench/c_call.c

clean:
	rm -rf build .venv
