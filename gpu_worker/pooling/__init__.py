"""Models that answer a prompt with one vector: embedders and rerankers."""
