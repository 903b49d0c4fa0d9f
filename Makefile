# make demo               run Video Sparse Attention
# make test               every check that needs no GPU
# make test PKG=vsa       one package (a folder of packages/), with only core beside it
# make test-gpu           the GPU tests, compute-sanitizer included
# make emulated           build the Blackwell kernels for those tests on Hopper; see docs/emulator.md

PYTHON ?= python3
BIN := .venv/bin
PACKAGES := $(if $(PKG),packages/$(PKG),$(wildcard packages/*))
TESTS := $(addsuffix /tests,$(PACKAGES)) $(if $(PKG),,tests)

.PHONY: demo emulated test test-gpu test-env

demo:
	@$(PYTHON) tools/devenv.py
	@$(BIN)/attn demo

test-env:
	@$(PYTHON) tools/devenv.py --test $(PKG)

test: test-env
	$(BIN)/ruff check $(if $(PKG),$(PACKAGES),.)
	$(BIN)/ruff format --check $(if $(PKG),$(PACKAGES),.)
	$(BIN)/mypy $(addsuffix /src,$(PACKAGES)) $(wildcard $(addsuffix /examples,$(PACKAGES))) $(if $(PKG),,tools docs/example-plugin/attn_example.py)
	$(if $(PKG),,$(BIN)/lint-imports)
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -m "not gpu" -n auto --maxprocesses 4 --dist loadfile $(TESTS)

emulated: test-env
	$(BIN)/pip install --quiet --no-deps ninja nvidia-cutlass==4.2.0.0
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/headers tokenspeed-deepgemm==2.5.0.post20260629
	PYTHONPATH=.venv/headers PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/emulation/build.py $(if $(FASTVIDEO),--fastvideo $(FASTVIDEO))

test-gpu: test-env
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: PyTorch sees no GPU')"
	$(BIN)/pytest -m gpu -n auto --maxprocesses 8 $(TESTS)
