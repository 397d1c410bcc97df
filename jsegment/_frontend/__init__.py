"""Checks what the caller passed, and brings it to the form that a formula expects."""
