"""Runs kernels for sm_100a on sm_90a, by rewriting their PTX. See docs/emulator.md."""
