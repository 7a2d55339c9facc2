"""Every flag, defined once: a dataclass field is `--its-name` and `OCTAVO_ITS_NAME`."""
