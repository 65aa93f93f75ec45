"""Oracles, their journal, and the chief and workers: all that touches keras-tuner's insides."""
