name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The runners have no GPU, and torch's CPU build is a fraction of the size.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  package:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        package: [attn-core, backend-select, sm120-fwd, sparse-mla-v4, vsa]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - uses: mamba-org/setup-micromamba@v2
      - run: make test PKG=${{ matrix.package }}

  all:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  pure-wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip wheel --no-deps --wheel-dir dist packages/attn-core packages/vsa
        env:
          TORCH_CUDA_ARCH_LIST: none
      - uses: actions/upload-artifact@v4
        with:
          name: pure-wheels
          path: dist/*-py3-none-any.whl
          if-no-files-found: error

  windows:
    needs: pure-wheels
    runs-on: windows-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: pure-wheels
          path: dist
      - run: python -m pip install --find-links dist attn-vsa triton-windows pytest
      - run: attn demo
      - run: >-
          python -m pytest -m "not gpu" packages/vsa/tests/cpu/test_without_unix.py
          packages/vsa/tests/cpu/test_approximate_attention.py packages/vsa/tests/cpu/test_comfyui.py
