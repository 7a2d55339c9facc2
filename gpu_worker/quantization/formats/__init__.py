"""Each module here reads one family of checkpoint formats."""
