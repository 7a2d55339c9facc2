"""Chat completions: messages and tools going in; reasoning, content and calls coming out."""
