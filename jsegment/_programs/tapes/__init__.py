"""Compiles the arithmetic of one edge into a *tape*, which a kernel runs with edges in its lanes.

`fusing.py` picks the equations of a region that go on a tape, and `calling.py` takes them through
these steps. Here is `x * w + y`, where `w` is a scalar and the others have four columns:

    symbols.py      n6..9 = n1..4 × n5                 n14..17 = n6..9 + n10..13
    simplifying.py  n14..17 += n1..4 × n5              n14..17 += n10..13
    grouping.py     three loads, two instructions of four items, and a store
    scheduling.py   load x, load w, multiply, load y, add, store
    slots.py        s7..10 = s2..5 × s6                s7..10 += s3..6

`_backends/tape.py` encodes the result.
"""
