"""The Redis index of which replica holds which prefix."""
