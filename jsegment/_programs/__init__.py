"""Tools that trace a whole function, and work on its program."""
