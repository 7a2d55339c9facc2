"""What every service process needs: gRPC, health, probes, metrics and logs."""
