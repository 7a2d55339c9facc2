"""What the scheduler records of its replicas. The doctor and its metrics read it."""
