"""The public functions that trace a whole program."""
