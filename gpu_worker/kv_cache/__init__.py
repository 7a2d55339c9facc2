"""The paged KV cache: what each layer keeps, and the one pool of blocks that holds it."""
