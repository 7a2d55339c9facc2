"""The doctor, the trace and the dashboard."""
