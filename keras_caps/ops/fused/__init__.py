"""What the CPU kernels share. Importing any part of it needs llvmlite.

The words used here:

- A *row* is one set of parents with its children: an example, or one window of it.
- A *tile* is the rows that run side by side, one in each *lane* of a vector. With too
  few rows to fill the lanes, each row's children are cut into *slices*, and a lane is
  one slice of one row.
- A *step* is one child in each lane, and a *bundle* is a few steps, whose votes fit the
  first cache. A *block* is a run of bundles, and a task is one block of one tile.
- A *wave* is as many tiles as fit the last cache. A *sweep* runs the tasks of a wave in
  parallel, and the blocks' sums are then added in a fixed order.
"""
