"""--worker-port: one connection, on which nothing is said."""

from trio_replica.launching import Address

from .check import Check, CheckFailed
from .owners import listening_hosts


class PortCheck(Check):
    def __init__(self, address: Address, *, is_here: bool) -> None:
        """A worker checks its own port, which `is_here`, and then the leader checks it too."""
        super().__init__(f"--worker-port at {address}")
        self._address = address
        self._is_here = is_here

    async def run(self) -> None:
        try:
            async with self._connect(self._address):
                pass
        except CheckFailed as failure:
            if not self._is_here:
                advice = (
                    "it accepted earlier on its own host, so it has closed, or a firewall blocks it"
                )
                raise CheckFailed(f"{failure}; {advice}") from None
            # Many servers listen on loopback alone unless they are told otherwise.
            if others := (await listening_hosts(self._address.port)) - {self._address.host}:
                raise CheckFailed(
                    f"{failure}; that port is open only at {', '.join(sorted(others))}, "
                    "so have the worker listen at {node_addr}"
                ) from None
            raise
