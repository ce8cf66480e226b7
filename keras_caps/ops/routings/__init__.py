"""The routing algorithms.

`NAME.py` has an algorithm's formulas and then its tuned portable form. `NAME_kernel.py`
has its CPU kernel, and is imported only when that runs, since it needs llvmlite.
"""
