"""Whole models: Octavo's own decoder, and transformers' code for other families."""
