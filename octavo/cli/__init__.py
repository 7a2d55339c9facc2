"""The `octavo` command. Each command imports what it needs, so that the others start fast."""
