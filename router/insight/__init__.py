"""What the server is doing and why it is slow: metrics, the doctor, traces and the dashboard."""
