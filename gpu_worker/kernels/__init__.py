"""The arithmetic of a step. Start at `ops.py`."""
