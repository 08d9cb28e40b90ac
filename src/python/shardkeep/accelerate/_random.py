"""The state of the random generators that a whole process shares."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device | None = None) -> dict[str, Any]:
    """The state of Python's, NumPy's and PyTorch's own generators, and of that on `device`."""
    version, words, spare = random.getstate()
    state = {
        "python": (version, np.array(words, np.uint32), spare),  # Quicker to save than 625 numbers.
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device | None = None) -> None:
    """Restores what `random_state` gave. A kind of device that it was not given is left alone."""
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device is not None and device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
