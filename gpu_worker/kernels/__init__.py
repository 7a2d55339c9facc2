"""The arithmetic of a step. Start at `ops.py`.

The modules here are the interface and its references. Each folder is a backend: `gpu` in Triton,
`native` in C for a CPU, and `pytorch` for wherever those cannot serve.
"""
