"""Helpers for launchers: addresses, what a scheduler says, secrets and sets of ranks.

No program needs these to open a replica. They are for one that checks its own command line before
it does, or that tells its children where to meet, and so must agree with the library.
"""

from ._config.scheduler import Scheduler, find_scheduler
from ._config.secret import choose_secret
from ._util.address import Address, is_loopback
from ._util.hosts import is_this_host
from ._util.open_files import make_room_for
from ._util.text import from_ranges, to_ranges

__all__ = [
    "Address",
    "Scheduler",
    "choose_secret",
    "find_scheduler",
    "from_ranges",
    "is_loopback",
    "is_this_host",
    "make_room_for",
    "to_ranges",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
