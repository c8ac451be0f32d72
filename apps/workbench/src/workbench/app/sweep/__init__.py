"""Sweeps: one model, compiled at every point of a grid."""
