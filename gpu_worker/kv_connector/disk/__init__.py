"""The disk tier: KV in files that outlive the process."""

from gpu_worker.kv_connector.disk.tier import DiskTier

__all__ = ["DiskTier"]
