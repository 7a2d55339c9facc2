"""`octavo bench`: one client that measures Octavo and any OpenAI-compatible server alike.

A workload (`workload.py`) is drawn as conversations, which `traffic.py` sends to a target
(`grpc_target.py`, `http_target.py`) when each is due. Every request leaves one sample, whether it
succeeds or fails, and `summary.py` turns the samples into figures. `run.py` puts these together.
"""
