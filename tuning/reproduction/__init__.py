"""The Demon paper's published results: which runs reproduce each, and the verdict on them."""
