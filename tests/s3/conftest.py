"""These run under scripts/loopback, in one process."""

import sys

from buckets import folder, proxy, server, servers
from tools import ROOT

__all__ = ["folder", "proxy", "server", "servers"]

sys.path.append(str(ROOT / "tests/frameworks"))
