"""Choosing a replica for a request, and another when that one fails."""
