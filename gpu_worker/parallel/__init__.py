"""Spreads one replica over several ranks, on one machine or many."""
