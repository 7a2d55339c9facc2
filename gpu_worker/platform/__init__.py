"""The machine: devices, container limits, and copies between host and device."""
