"""The portable backend, vsa.triton."""
