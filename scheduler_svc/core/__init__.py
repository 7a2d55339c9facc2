"""The planner and its parts. They have no I/O, clock or thread."""
