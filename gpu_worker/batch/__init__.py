"""The running requests' state on the device, and the batch that a plan makes of it."""
