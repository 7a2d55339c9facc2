"""Checks kernels against their twins, and replayed steps against eager ones, before serving."""
