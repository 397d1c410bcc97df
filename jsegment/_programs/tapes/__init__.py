"""Compiles the work of one row into a *tape*, which a kernel runs with rows in its vector lanes.

`compile.py` takes a region through these steps. Here is `x * w + y`, where `w` has one column and
the others have four:

    scalarize.py  n7..10 = n2..5 × n6              n15..18 = n7..10 + n11..14
    simplify.py   n15..18 = n2..5 × n6 + n11..14
    vectorize.py  three loads, one instruction of four items, and a store
    schedule.py   load x, load w, load y, combine, store
    allocate.py   s11..14 = s7..10 + s2..5 × s6

`ports.py` has the arrays that a tape reads and writes, and `_backends/tape.py` its format.
"""
