"""The decompositions that only ExecuTorch gets."""
