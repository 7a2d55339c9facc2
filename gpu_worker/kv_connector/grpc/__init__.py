"""The transport over gRPC. Start at `transport.py`; `protos/kv_peer.proto` has the calls."""
