"""Searches on keras-tuner: `Tuner` for a user's own model, and the engine behind `tune`."""
