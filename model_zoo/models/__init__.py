"""The networks, in `keras.ops` only, each with the loss and metric that are its own."""
