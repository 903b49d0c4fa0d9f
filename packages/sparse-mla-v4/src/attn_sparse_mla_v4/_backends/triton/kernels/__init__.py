"""The Triton kernels. Importing any module here but `tuning` imports Triton."""
