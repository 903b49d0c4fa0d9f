"""`vsa_pool`: the mean of each block of tokens."""
