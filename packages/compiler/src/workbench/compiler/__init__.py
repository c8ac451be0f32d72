"""Compiles Hugging Face models to an exact HBM map and a runnable program."""
