"""Processes, the device mesh, and what is sharded over it."""
