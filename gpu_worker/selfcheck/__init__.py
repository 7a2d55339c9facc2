"""Checks kernels against their references, and replayed steps against eager ones, at start."""
