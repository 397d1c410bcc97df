"""Orders the instructions so that a value is used soon after it is made."""

from collections import defaultdict
from collections.abc import Sequence

from jsegment._backends.tape import Code, Instruction, Port
from jsegment._programs.policy import is_tape_row


def scheduled(ports: Sequence[Port], instructions: list[Instruction]) -> list[Instruction]:
    """Whatever the latest instruction made ready runs next.

    Loads, and work on narrow rows alone, wait until they are asked for. So a tape streams through
    its wide rows, and does all that it can with some columns before it loads more.
    """
    needs = _needs(instructions)
    is_load = [x.code is Code.load for x in instructions]
    narrow = [
        x.code is Code.load and not is_tape_row(ports[x.place[0]].width) for x in instructions
    ]
    readers: list[list[int]] = [[] for _ in instructions]
    for number, instruction in enumerate(instructions):
        if instruction.code not in (Code.load, Code.store):
            narrow[number] = all(narrow[x] for x in needs[number])
        for x in () if narrow[number] else needs[number]:
            readers[x].append(number)
    lazy = [a or b for a, b in zip(is_load, narrow, strict=True)]
    # What needs only those is no reason to wait either.
    awaited = [not lazy[x] and not all(lazy[y] for y in each) for x, each in enumerate(needs)]
    waiting = [sum(awaited[x] for x in each) for each in needs]

    order, done = [], [False] * len(instructions)
    ready = [x for x in reversed(range(len(instructions))) if not lazy[x] and not waiting[x]]
    while ready:
        pending = [ready.pop()]
        while pending:
            if missing := [x for x in needs[pending[-1]] if not done[x]]:
                pending += missing[::-1]
            elif not done[number := pending.pop()]:
                done[number] = True
                order.append(instructions[number])
                for reader in () if narrow[number] else reversed(readers[number]):
                    waiting[reader] -= awaited[number]
                    if not waiting[reader]:
                        ready.append(reader)
    return order


def _needs(instructions: list[Instruction]) -> list[list[int]]:
    """The instructions that must run before each."""
    makers: dict[int, list[int]] = defaultdict(list)
    for number, instruction in enumerate(instructions):
        for node in instruction.results.tolist():
            makers[node].append(number)
    return [sorted({x for node in {*each.reads()} for x in makers[node]}) for each in instructions]
