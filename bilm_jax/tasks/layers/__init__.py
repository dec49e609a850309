"""The layers that task networks are built from."""
