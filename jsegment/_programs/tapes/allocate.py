"""Gives each block neighbouring slots for as long as it is live, and so makes the tape's words."""

from collections import defaultdict

import numpy as np

from jsegment._backends.tape import Code, opcodes
from jsegment._programs.ir.symbols import ZERO_NODE
from jsegment._programs.tapes.schedule import Blocks
from jsegment._programs.tapes.vectorize import Instruction


def allocate(instructions: list[Instruction], blocks: Blocks, order: list[int]) -> Code:
    times = np.zeros(len(instructions), np.int64)
    times[order] = np.arange(len(order))
    last = np.zeros(len(blocks.of_nodes), np.int64)
    np.maximum.at(last, blocks.read, times[blocks.readers])
    made, ends = blocks.made.tolist(), last[blocks.made].tolist()

    firsts = {0: 0, ZERO_NODE: ZERO_NODE}  # The first slot of each block.
    free: dict[int, list[int]] = defaultdict(list)  # By size. The last is still in the cache.
    ending: dict[int, list[tuple[int, int]]] = defaultdict(list)
    numbers, cursors = opcodes(), dict[int, int]()
    slots, headers, is_first = ZERO_NODE + 1, [], []
    for time, number in enumerate(order):
        each, block = instructions[number], made[number]
        is_first.append(block >= 0 and block not in firsts)
        if is_first[-1]:
            if free[each.items]:
                firsts[block] = free[each.items].pop()
            else:
                firsts[block], slots = slots, slots + each.items
            ending[ends[number]].append((each.items, firsts[block]))
        for size, first in ending.pop(time, ()):
            free[size].append(first)
        terms = each.terms if each.cursor < 0 else cursors.setdefault(each.cursor, len(cursors))
        headers.append(
            (numbers[each.opcode], each.items, terms, firsts.get(block, 0), each.port, each.place)
        )

    bases = np.zeros(len(blocks.of_nodes), np.int64)
    bases[list(firsts)] = list(firsts.values())
    ordered = [instructions[number] for number in order]
    operands, lengths = (
        np.concatenate([x.operands for x in ordered]),
        [len(x.operands) for x in ordered],
    )
    nodes = np.maximum(operands, 0)
    is_unwritten = (
        np.where(is_first, blocks.made[order], -1).repeat(lengths) == blocks.of_nodes[nodes]
    )
    places = np.where(is_unwritten, ZERO_NODE, (bases[blocks.of_nodes] + blocks.offsets)[nodes])
    return Code(
        headers=np.array(headers, np.int32),
        operands=np.where(operands < 0, ~operands, places).astype(np.uint32),
        factors=np.concatenate([x.factors for x in ordered]),
        slots=slots,
    )
