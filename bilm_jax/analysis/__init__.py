"""Probes, contextuality, and pages that show them."""
