"""The random generators of a rank. Lightning does not save them, and dropout needs them."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def states(device: Any) -> dict[str, Any]:
    version, words, spare = random.getstate()
    found = {
        "python": (version, np.array(words, np.uint32), spare),  # Quicker than 625 numbers.
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        found[device.type] = torch.get_device_module(device).get_rng_state(device)
    return found


def restore(saved: dict[str, Any], device: Any) -> None:
    version, words, spare = saved["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["cpu"])
    if device.type != "cpu" and device.type in saved:
        torch.get_device_module(device).set_rng_state(saved[device.type], device)
