"""`vsa_select`: the key blocks that each query block keeps, and attention between the blocks' means."""
