"""Images in prompts: when each is prepared, what is cached of it, and what a step encodes."""
