"""Brings waiting requests' KV into the pool, from the lower tiers and from other replicas."""
