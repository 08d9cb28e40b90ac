"""Imported by the server that ranks are forked from: see `ranks.preload`."""

import atexit
import contextlib
import gc
import importlib
import os

gc.disable()
for name in os.environ["SHARDKEEP_TEST_PRELOAD"].split():
    with contextlib.suppress(ImportError):  # A rank that needs the module reports it.
        importlib.import_module(name)
# Otherwise a collection in a rank goes through all of these modules, and so copies their pages.
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # Or nanobind would report what is frozen as leaked.
