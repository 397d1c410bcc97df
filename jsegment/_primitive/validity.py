"""Checks that a `Spec` and its operands agree. The kernels take their sizes from the `Spec`."""

import math

import numpy as np

from jsegment._backends.spec import Factor, Op, Scale, Shapes, Slot, Spec


def check(spec: Spec, operands: Shapes) -> None:
    if fault := _fault(spec, operands):
        shapes = {role: value.shape for role, value in operands.present().items()}
        raise ValueError(f"A call of jsegment's primitive is malformed: {fault}. {spec}, {shapes}")


def _is_as_needed(operand: object, needed: bool) -> bool:
    return operand is not None if needed else operand is None


def _fault(spec: Spec, operands: Shapes) -> str | None:
    present, rank = operands.present(), spec.batch_rank
    if operands.ids is None or len(operands.ids.shape) != rank + 1:
        return "ids must be a vector"
    if spec.op is Op.moments:
        scalars = operands.probe is not None and math.prod(spec.features(operands)) == 1
        return None if scalars and spec.dtype == np.float32 else "moments are of float32 scalars"
    probed = spec.op is Op.rank or spec.factor not in (Factor.none, Factor.first)
    if spec.op is not Op.top and not _is_as_needed(operands.probe, probed):
        return "the probe does not suit the factor"
    if not _is_as_needed(operands.center, probed or spec.factor is Factor.first):
        return "the center does not suit the factor"
    if spec.scale is not Scale.none and not (spec.op is Op.sum and spec.reduces(operands)):
        return "only a sum over several edges has a scale"
    scans = spec.op in (Op.cumsum, Op.others)
    suits_slot = not spec.reduces(operands) if scans else spec.reduces(operands)
    if spec.op is not Op.sum and not suits_slot:
        return f"{spec.op.name} does not suit the slot"

    edges, features = spec.edges(operands), spec.features(operands)
    if spec.head_rank > len(features) or (spec.head_rank and spec.slot is not Slot.weights):
        return "head_rank does not suit the slot"
    if operands.mask is not None and not _takes_mask(spec, operands):
        return "the mask does not suit the call"
    rows = edges if operands.indices is None else spec.table_rows
    expected = {"table": (rows, *features), "probe": (rows, *features), "fill": ()}
    expected["mask"] = (edges, *features)
    expected |= dict.fromkeys(("segments", "center", "offset"), (spec.num_segments, *features))
    for role, value in present.items():
        shape = tuple(value.shape[rank:])
        if role in ("weights", "probe_weights"):
            expected[role] = (edges, *features[: len(shape) - 1])
        if shape != expected.get(role, (edges,)):
            return f"{role} should have shape {expected.get(role, (edges,))}"
        if role not in expected and value.dtype.kind not in "iu":
            return f"{role} must hold integers"
    return None


def _takes_mask(spec: Spec, operands: Shapes) -> bool:
    """A scale would need a count for each column, and a dot product would sum those."""
    if spec.reduces(operands):
        by_column = spec.scale is Scale.none
    else:
        by_column = spec.slot is not Slot.weights or spec.head_rank == len(spec.features(operands))
    return by_column and operands.indices is None and spec.op in (Op.sum, Op.max, Op.min)
