name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      publish:
        description: Upload to PyPI. This works only on a tag.
        type: boolean
        default: false

permissions:
  contents: read

env:
  TORCH_CUDA_ARCH_LIST: "8.0;8.6;8.9;9.0a;10.0a;10.3a;12.0a;12.1a"

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: python -m pip install --requirement requirements-release.txt
      - run: python tools/release.py --out dist --machine x86_64 aarch64
      # For Windows and macOS, which get no images.
      - run: TORCH_CUDA_ARCH_LIST=none python tools/release.py --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/*
          if-no-files-found: error

  draft:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}

  publish:
    if: inputs.publish && github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          # A package that has not changed keeps its version.
          skip-existing: true
