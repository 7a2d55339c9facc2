"""What is kept and exported of each request: its record, its trace, and vLLM's metrics."""
