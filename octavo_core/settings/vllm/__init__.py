"""vLLM's flags and arguments: each is honoured, accepted as harmless, or refused with a reason."""
