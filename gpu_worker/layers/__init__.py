"""The layers that model families share, each holding its rank's shard of the weights."""
