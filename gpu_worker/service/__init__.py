"""The worker as a service: its ports, its stream to a scheduler, and its step loop."""
