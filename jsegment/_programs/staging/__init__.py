"""Holds a program in a primitive until JAX has differentiated it and its platform is known."""

from jsegment._programs.staging import derivatives  # noqa: F401  It registers the call's rules.
