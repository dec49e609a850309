"""Kernels, as pure functions of arrays."""
