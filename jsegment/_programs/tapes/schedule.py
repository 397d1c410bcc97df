"""Orders the instructions so that a value is used soon after it is made, while it is in L1.

The results of an instruction, or of the pieces of a sum, are a *block*. Once one is complete, what
reads it runs next, with the little else that this needs. So a tape streams through its wide rows,
and does all that it can with some columns before it loads more.
"""

from typing import NamedTuple

import numpy as np

from jsegment._backends.tape import MOST_ITEMS
from jsegment._programs.ir.symbols import ZERO_NODE
from jsegment._programs.tapes.vectorize import Instruction

# A reader waits for its turn if it needs more than so many other instructions first.
_FURTHEST = 12
# A block whose values are each read so often by one instruction is a common factor. To follow it
# would lead to all the columns at once.
_BROADCAST = 4


class Blocks(NamedTuple):
    of_nodes: np.ndarray
    offsets: np.ndarray  # Of each node in its block.
    made: np.ndarray  # By each instruction, or -1.
    readers: np.ndarray  # These three have an entry for each instruction and block that it reads.
    read: np.ndarray
    is_common: np.ndarray


def find_blocks(instructions: list[Instruction], nodes: int) -> Blocks:
    sizes = np.array([len(x.results) for x in instructions])
    results = np.concatenate([x.results for x in instructions])
    firsts = (np.cumsum(sizes) - sizes).repeat(sizes)
    # A block is named by its first node.
    of_nodes, offsets = np.arange(nodes), np.zeros(nodes, np.int64)
    of_nodes[results], offsets[results] = results[firsts], np.arange(len(results)) - firsts
    made = np.full(len(instructions), -1)
    made[sizes > 0] = results[(np.cumsum(sizes) - sizes)[sizes > 0]]

    operands = np.concatenate([x.operands for x in instructions])
    lengths = np.array([len(x.operands) for x in instructions])
    readers = np.arange(len(instructions)).repeat(lengths)
    within = np.arange(len(operands)) - (np.cumsum(lengths) - lengths)[readers]
    held = np.array([x.terms if x.opcode == "combine" else 0 for x in instructions])
    uses = np.where(within < held[readers], _BROADCAST, 1)
    chosen = (operands > ZERO_NODE) & (of_nodes[np.maximum(operands, 0)] != made[readers])
    readers, operands, uses = readers[chosen], operands[chosen], uses[chosen]
    keys = readers * nodes + of_nodes[operands]
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    if not len(starts):
        return Blocks(of_nodes, offsets, made, starts, starts, starts > 0)
    distinct = np.bitwise_count(np.bitwise_or.reduceat(1 << offsets[operands[order]], starts))
    is_common = np.add.reduceat(uses[order], starts) >= _BROADCAST * distinct
    readers, read = np.divmod(keys[order[starts]], nodes)
    return Blocks(of_nodes, offsets, made, readers, read, is_common)


def schedule(instructions: list[Instruction], blocks: Blocks, keeps_pieces: bool) -> list[int]:
    """Their numbers in order. `keeps_pieces` leaves those of each sum in theirs."""
    made = blocks.made.tolist()
    pieces: dict[int, list[int]] = {}  # Those of each block that have not run.
    needs: list[list[int]] = [[] for _ in instructions]
    followers: dict[int, list[int]] = {}
    unmade = [0] * len(instructions)  # How many of the blocks that each follows.
    is_source = [x.opcode in ("load", "gather", "gather_or_fill", "splat") for x in instructions]
    for number, instruction in enumerate(instructions):
        if instruction.opcode == "begin":
            made[number] = -2 - instruction.cursor
        elif instruction.cursor >= 0:
            needs[number].append(-2 - instruction.cursor)
        pieces.setdefault(made[number], []).append(number)
    for reader, block, is_common in zip(*(x.tolist() for x in blocks[3:]), strict=True):
        needs[reader].append(block)
        if not (is_common or is_source[reader]):
            followers.setdefault(block, []).append(reader)
            unmade[reader] += 1
    is_matrix = [x.opcode in ("matmul", "matmul_transposed", "outer") for x in instructions]
    reach = [1 if x else _FURTHEST for x in is_matrix]
    is_piece = [x != -1 and len(pieces[x]) > 1 for x in made]
    inputs = {x: sum(instructions[y].terms for y in own) for x, own in pieces.items() if x != -1}
    done, order, waiting = [False] * len(instructions), list[int](), list[int]()

    def missing(number: int) -> list[int]:
        earlier = [x for block in needs[number] for x in pieces[block]]
        if keeps_pieces and is_piece[number]:
            earlier += [x for x in pieces[made[number]] if x < number]
        return earlier

    def cone(number: int, most: float) -> list[int]:
        """It and all that must run first, or nothing if those are too many."""
        seen, pending = {number}, [number]
        while pending and len(seen) <= most:
            fresh = [x for x in missing(pending.pop()) if x not in seen]
            seen.update(fresh)
            pending += fresh
        return sorted(seen) if len(seen) <= most else []

    def run(numbers: list[int]) -> None:
        for number in numbers:
            done[number] = True
            order.append(number)
            if (block := made[number]) != -1:
                pieces[block].remove(number)
                readers = () if pieces[block] else followers.get(block, ())
                # A matrix is followed along its longer side, so that only the shorter one is live.
                tiles = sum(is_matrix[x] and made[x] != -1 for x in readers)
                outputs = tiles * MOST_ITEMS if tiles > _FURTHEST else 0
                for x in reversed(readers):
                    unmade[x] -= 1
                    is_late = is_matrix[x] and outputs > inputs.get(made[x], 0)
                    if unmade[x] < reach[x] and not is_late:
                        waiting.append(x)

    roots = [number for number, x in enumerate(made) if x == -1]
    for root in roots:
        while not done[root]:
            first = root
            while earlier := missing(first):
                first = next((x for x in earlier if not is_source[x]), earlier[0])
            run([first])
            while waiting:
                if not done[number := waiting.pop()]:
                    run(cone(number, reach[number]))
    return order
