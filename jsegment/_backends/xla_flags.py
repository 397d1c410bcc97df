"""Reads XLA's own flags, which JAX has no public way to ask for."""

import os
import re
from pathlib import Path

_DETERMINISM = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
# A quoted value is taken whole, so that nothing inside it passes for a flag.
_FLAG = re.compile(r"""\s*--([\w-]+)(?:=('[^']*'|"(?:\\.|[^"\\])*"|\S*))?""")


def deterministic() -> bool:
    """Whether XLA_FLAGS asks for the same bits on every run of a GPU program."""
    text = os.environ.get("XLA_FLAGS", "")
    # XLA takes anything that does not start like a flag for the name of a file of them.
    if not text.lstrip().startswith("-") and os.path.isfile(text):
        text = Path(text).read_text("utf-8")
    flags, position = {}, 0
    while flag := _FLAG.match(text, position):
        name, value = flag.groups("true")
        flags[name] = value.strip("'\"").lower() in ("true", "1")
        position = flag.end()
    return any(flags.get(name, False) for name in _DETERMINISM)
