"""The HTTP server: connections, limits on bodies, API keys, and the table of routes."""
