"""Puts the Megatron in the folder SHARDKEEP_TEST_MEGATRON, if any, before the installed one."""

import os
import sys


def _no_compiler(*_, **__):
    raise RuntimeError("there is no GPU to compile for")


if folder := os.environ.get("SHARDKEEP_TEST_MEGATRON"):
    import numpy
    import torch
    import torch.utils.cpp_extension

    sys.path.insert(0, folder)
    torch.utils.cpp_extension.load_inline = _no_compiler  # 0.15 builds a CUDA allocator on import.
    # Older releases use names that these have withdrawn.
    torch.jit.script = torch.jit._script.script
    vars(numpy)["product"] = numpy.prod
