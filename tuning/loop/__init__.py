"""The training loop: what `keras.Model.fit` does, with many steps to a call.

A model's own steps are compiled, and the program then serves every model that is shown, by its
trace, to compute the same thing.
"""
