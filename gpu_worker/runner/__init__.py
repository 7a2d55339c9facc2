"""The model runner, which turns a plan into a step result."""
