"""Writes a traced graph as an ExecuTorch program, a `.pte` file.

A program is a list of calls, each to one of ExecuTorch's own kernels or to the XNNPACK library. Most of its own kernels
are portable loops with no vector instructions, so XNNPACK gets all the float32 work that it can do.

The file is written directly, with ExecuTorch's serialiser but not its compiler. That compiler traces the graph again
after each of dozens of passes, which takes minutes, and it hands XNNPACK few operators whose shapes vary.
"""

from fedwatt_export.to_executorch import elementwise, products, reductions  # noqa: F401  (they register lowerings)
