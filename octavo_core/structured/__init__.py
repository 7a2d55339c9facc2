"""Structured output: schemas, regexes and choices as grammars."""
