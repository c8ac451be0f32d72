"""A terminal workbench for bringing models up on accelerators."""
