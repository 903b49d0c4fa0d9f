"""`vsa_attend`: attention over the kept blocks, plus the gated coarse output."""
