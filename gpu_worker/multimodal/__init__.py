"""From an image's file to its embeddings: decoding, the processor, the tower and their caches."""
