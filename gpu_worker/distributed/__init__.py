"""A rank's place in its replica: its shards, and the collectives that join them."""
