"""The OpenAI-compatible API: its schemas, and their translation to and from calls."""
