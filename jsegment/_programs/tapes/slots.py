"""Gives each node a slot for as long as it is live."""

from collections.abc import Sequence

import numpy as np

from jsegment._backends.tape import ZERO, Code, Instruction, Port, Tape


def in_slots(ports: Sequence[Port], order: list[Instruction], nodes: int) -> Tape:
    last = np.zeros(nodes, np.int64)
    for place, instruction in enumerate(order):
        last[instruction.results] = last[instruction.reads()] = place
    last[0] = len(order)
    by_end = np.argsort(last, kind="stable")
    ends = np.searchsorted(last[by_end], np.arange(len(order) + 1))

    # A node that has no slot yet stands for zero, which is what the first piece of a sum adds to.
    slots, free, count = np.full(nodes, ZERO), list[int](), ZERO + 1
    slots[0] = 0
    instructions = []
    for place, instruction in enumerate(order):
        starts, operands = slots[instruction.results], slots[instruction.operands]
        fresh = instruction.results[starts == ZERO]
        lacking = max(len(fresh) - len(free), 0)
        free[:0], count = range(count, count + lacking), count + lacking
        # The slots that were freed last are taken first, since they are still in the cache.
        slots[fresh] = free[len(free) - len(fresh) :]
        del free[len(free) - len(fresh) :]
        adds = instruction.code in (Code.products, Code.combine)
        instructions.append(
            instruction._replace(
                results=slots[instruction.results],
                operands=np.concatenate([starts[:, None], operands], 1) if adds else operands,
                shared=tuple(slots[[*instruction.shared]].tolist()),
            )
        )
        ended = slots[by_end[ends[place] : ends[place + 1]]]
        free += ended[ended != ZERO].tolist()
    return Tape(tuple(ports), tuple(instructions), count)
