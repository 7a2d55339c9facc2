"""KV beside the steps: the tiers below the pool, and transfers between workers."""
