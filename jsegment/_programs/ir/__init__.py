"""Jaxprs and scalar symbols, with no knowledge of what any primitive means."""
