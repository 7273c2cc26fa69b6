"""Optimized implementations in portable JAX, for every platform."""
