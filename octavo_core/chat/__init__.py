"""Conversations into prompts, and a model's text into reasoning, content and tool calls."""
