"""The scheduler's account of one replica's KV cache. The planner sees only `KVCacheManager`."""
