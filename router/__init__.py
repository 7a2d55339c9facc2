"""The public APIs: choose a replica for each request and resume it after a failure."""
