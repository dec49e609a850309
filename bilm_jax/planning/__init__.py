"""Sizing a run up for some hardware, before anyone pays for it."""
