"""From a model's name to a model runner: loading, sizing the KV pool, warming up."""
