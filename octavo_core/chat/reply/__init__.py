"""The format of a model's replies, and the parser and the grammars that follow from it."""
