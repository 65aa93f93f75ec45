"""Callbacks that steer and report on keras-demon optimizers during `fit`."""
