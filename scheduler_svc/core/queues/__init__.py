"""The waiting requests: a queue for each API key, the keys' shares, and the limits on them all."""
