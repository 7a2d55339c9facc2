"""What the services share: request types, block hashing, text, settings and gRPC plumbing."""
