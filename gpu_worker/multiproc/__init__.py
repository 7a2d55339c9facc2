"""Runs one replica as several rank processes, on one machine or many."""
