"""The public functions, a family in each file: signature, docstring and formula."""
