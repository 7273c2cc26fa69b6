"""Optimized implementations for NVIDIA GPUs: cuDNN attention and two Pallas kernels."""
