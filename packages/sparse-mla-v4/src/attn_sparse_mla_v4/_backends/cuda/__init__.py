"""The backends mla.sm90, mla.sm100, v4.sm90, v4.sm100 and v4.cuda, whose kernels are in csrc."""
