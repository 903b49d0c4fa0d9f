# make demo               run Video Sparse Attention
# make check              the quick loop: lint, types and the CPU tests, with no kernel compiled
# make test               every check that needs no GPU
# make test PKG=vsa       one package (a folder of packages/), with only core beside it
# make test-gpu           the GPU tests, compute-sanitizer included
# make emulated           build the other GPUs' kernels for those tests on Hopper; see docs/internals/emulator.md
# make docs               build the manual and the API reference into site/

PYTHON ?= python3
BIN := .venv/bin
PACKAGES := $(if $(PKG),packages/$(PKG),$(wildcard packages/*))
TESTS := $(addsuffix /tests,$(PACKAGES)) $(if $(PKG),,tests)
CLANG_FORMAT := .venv/conda/bin/clang-format
# Many tests start Python on large libraries, which would otherwise be compiled to bytecode each time.
PYTEST_ON_CPUS := PYTHONDONTWRITEBYTECODE= CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -m "not gpu" -n auto --maxprocesses 4 --dist loadfile

.PHONY: check demo docs emulated lint test test-gpu test-env

demo:
	@$(PYTHON) tools/devenv.py
	@$(BIN)/attn demo

test-env:
	@$(PYTHON) tools/devenv.py --test $(PKG)

lint: test-env
	$(BIN)/ruff check $(if $(PKG),$(PACKAGES),.)
	$(BIN)/ruff format --check $(if $(PKG),$(PACKAGES),.)
	@if [ -x $(CLANG_FORMAT) ]; then \
	  find $(PACKAGES) include tests -name '*.cu' -o -name '*.cuh' | xargs $(CLANG_FORMAT) --dry-run --Werror; \
	else echo "clang-format is skipped; install micromamba, with which it is fetched"; fi
	$(BIN)/mypy $(addsuffix /src,$(PACKAGES)) $(wildcard $(addsuffix /examples,$(PACKAGES))) $(if $(PKG),,tools docs/example-plugin/attn_example.py)
	$(if $(PKG),,$(BIN)/lint-imports)

check: lint
	$(PYTEST_ON_CPUS) $(addsuffix /cpu,$(TESTS))

test: lint $(if $(PKG),,docs)
	$(PYTEST_ON_CPUS) $(TESTS)

docs: test-env
	$(BIN)/mkdocs build --quiet --strict

emulated: test-env
	$(BIN)/pip install --quiet --no-deps ninja nvidia-cutlass==4.2.0.0
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/headers tokenspeed-deepgemm==2.5.0.post20260629
	PYTHONPATH=.venv/headers PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/emulation/build.py $(if $(FASTVIDEO),--fastvideo $(FASTVIDEO))

test-gpu: test-env
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: PyTorch sees no GPU')"
	$(BIN)/pytest -m gpu -n auto --maxprocesses 8 $(TESTS)
