"""The OpenAI-compatible HTTP front: a thin layer over the request path that gRPC also takes."""
