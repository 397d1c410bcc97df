"""Compiles jsegment and `jax.ops` for an H100, with no GPU, and compares the programs."""
