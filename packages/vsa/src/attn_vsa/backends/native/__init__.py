"""The tuned Hopper backend, whose kernels are in csrc/sm90."""
