"""The backends vsa.sm90 and vsa.sm100, whose kernels are in csrc. The device's image decides which runs."""
