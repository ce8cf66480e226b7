"""What the fused kernels share. Importing any part of it needs llvmlite.

A lane is an example: a tile of them runs side by side through the same scalar steps.
A sweep goes over a tile's children a bundle at a time, and makes each bundle's votes
in the cache, so that they never reach memory.
"""
