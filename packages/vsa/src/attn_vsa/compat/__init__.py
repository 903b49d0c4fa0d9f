"""Other libraries' interfaces, served by our kernels."""
