"""Restarting, and what keeps a restart from failing as the last attempt did.

This file has the options. `handover` holds an attempt back while an old child may still run,
`leftovers` names what the last attempt left in shared memory, and `before_attempt` has every node
check itself before any child starts. A `recent_signal` rules a restart out.
"""

from dataclasses import dataclass

from ...options import flag, listed, seconds, seconds_or_inf, switch, whole_number


def _parse_exit_codes(texts: list[str]) -> frozenset[int]:
    try:
        return frozenset(map(whole_number(1, 255), listed(texts)))
    except ValueError as error:
        advice = "For a child that a signal killed, give 128 plus its number, as 137 for SIGKILL"
        raise ValueError(f"{error}. {advice}") from None


@dataclass(frozen=True, kw_only=True)
class RestartOptions:
    max_restarts: int = flag(0, whole_number(0), "N", "How often to re-form after a failure.")
    stable_after: float = flag(
        3600, seconds_or_inf, "SECONDS", "Being ready this long restores the restarts."
    )
    replace_preempted: bool = switch(
        "After SIGTERM this node leaves, and the others re-form without spending a restart."
    )
    no_restart_on: frozenset[int] = flag(
        frozenset(),
        _parse_exit_codes,
        "CODE",
        "A failure with this exit code is final; for a signal, give 128 plus its number. It may be "
        "repeated, and must be the same on every node.",
        repeated=True,
    )
    before_attempt: str | None = flag(
        None,
        str,
        "COMMAND",
        "A shell runs this on each node before its children. A node where it fails leaves.",
    )
    before_attempt_timeout: float = flag(
        60, seconds, "SECONDS", "Time for that command, after which it fails with code 124."
    )

    @property
    def re_forms(self) -> bool:
        """Whether the user expects the replica to outlive an attempt."""
        return self.max_restarts > 0 or self.replace_preempted
