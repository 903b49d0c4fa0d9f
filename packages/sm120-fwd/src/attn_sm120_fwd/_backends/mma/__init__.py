"""The backend sm120.mma, whose kernels are in csrc/attention/sm80."""
