name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH_CUDA_ARCH_LIST: "9.0a;10.0a;10.3a;12.0a;12.1a"
  CUDA_HOME: wheels

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # An image needs at least the glibc and libstdc++ that it was built with, so these are the oldest runners.
        include:
          - { machine: x86_64, runner: ubuntu-22.04 }
          - { machine: aarch64, runner: ubuntu-22.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install build
      - run: python tools/release.py --out dist
      # For Windows and macOS, which get no images.
      - if: matrix.machine == 'x86_64'
        run: TORCH_CUDA_ARCH_LIST=none python tools/release.py --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.machine }}
          # The sdists and the pure wheels are taken from one machine.
          path: ${{ matrix.machine == 'x86_64' && 'dist/*' || 'dist/*aarch64.whl' }}
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
