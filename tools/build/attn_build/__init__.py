"""Builds a plugin's ahead-of-time images. It runs inside the build environment, without torch."""
