"""Queues, KV block pools and batch plans for any number of replicas."""
