"""Optimized implementations and workarounds for the XLA CPU backend."""
