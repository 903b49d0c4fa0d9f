"""The portable backends, mla.triton and v4.triton. Triton is imported at the first launch."""
