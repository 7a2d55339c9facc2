"""From a call to requests, and from their tokens back to text."""
