"""Pickles of the first release name this module."""

from jsegment._frontend.segments import Segments  # noqa: F401
