"""Facts about a program that several passes need. Nothing here changes one."""
