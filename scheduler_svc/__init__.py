"""Queues, the block ledger and batch plans for any number of replicas."""
