"""What a program costs a GPU, counted from the text that XLA's compiler gives for it."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

# With no card to time them on, matrix products must take cuBLAS's first choice.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# Instructions that only name memory, or whose bodies are charged in their place.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "while", "call"}
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$", re.M)


@dataclasses.dataclass(frozen=True)
class Weight:
    moved: int  # Bytes: each kernel is charged once for its operands and its result.
    held: int  # Bytes of temporaries.
    scatters: int
    id_scatters: int  # Those among them that only count or mark ids.
    float64: bool


@functools.cache
def _card() -> jax.Device:
    description = Path(__file__).with_name("h100.txtpb").read_text("utf-8")
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    ).devices[0]


def weigh(function: Callable[..., Any], *shapes: Any) -> Weight:
    """Compiles `function` for arguments of these shapes."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([_card()], ("card",)), jax.P())
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
    )
    compiled = jax.jit(function).lower(*placed).compile(_OPTIONS)
    text = compiled.as_text()
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(text)}
    scattered = re.findall(r"= (\S+) scatter\(", text)
    return Weight(
        moved=_moved(bodies, ""),
        held=compiled.memory_analysis().temp_size_in_bytes,
        scatters=len(scattered),
        id_scatters=sum(bool(re.match(r"s32\[\d+(,1)?\]", result)) for result in scattered),
        float64="f64[" in text,
    )


def _moved(bodies: dict[str, str], computation: str) -> int:
    sizes: dict[str, int] = {}
    total = 0
    for name, result, opcode, operands, rest in _INSTRUCTION.findall(bodies[computation]):
        sizes[name] = _bytes(result)
        if opcode not in _FREE:
            total += sizes[name] + sum(
                sizes[each] for each in set(re.findall(r"%[\w.-]+", operands))
            )
        elif body := re.search(r"(?:body|to_apply)=(%[\w.-]+)", rest):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            total += _moved(bodies, body[1]) * (int(trips[1]) if trips else 1)
    return total


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    )
