"""How a run begins: fresh, resumed, branched or from weights. `decide.py` is the one to read."""
