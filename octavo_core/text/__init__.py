"""Text in and out: tokenizers, chat templates, detokenising and stop strings."""
