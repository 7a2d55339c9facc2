"""GGUF, llama.cpp's format: one file with a model's settings, tokenizer, template and weights.

Each of those is turned back into what a folder in transformers' format would hold, so that the
rest of the worker need not know. `quantization/formats/gguf.py` unpacks the quantised tensors.
"""
