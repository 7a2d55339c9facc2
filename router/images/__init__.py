"""From the images of a prompt to what they expand to: fetching, digests and asking replicas."""
