"""From the publishers' files, or tensorflow-datasets, to NumPy arrays."""
