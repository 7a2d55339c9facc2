"""Reads a checkpoint and builds the part of its model that one rank runs."""
