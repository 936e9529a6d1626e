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
        "After SIGTERM this node leaves, and the others re-form without spending a restart. With "
        "--serve the replica drains first, so allow for --drain-delay, --drain-timeout and "
        "--grace."
    )
    no_restart_on: frozenset[int] = flag(
        frozenset(),
        _parse_exit_codes,
        "CODE",
        "A failure with this exit code is final; for a signal, give 128 plus its number. It may be "
        "repeated, and must be the same on every node. Only the cause's code counts, and not that "
        "of a child that lost a peer, timed out waiting for one, or was ended by its own "
        "watchdog in a collective.",
        repeated=True,
    )
    before_attempt: str | None = flag(
        None,
        str,
        "COMMAND",
        "A shell runs this on each node before its children. A node where it fails leaves. It "
        "gets no input, and whatever it leaves running is stopped. $TRIO_REPLICA_LEFTOVERS names "
        "a list of what the last attempt left in /dev/shm, with a zero byte after each path.",
    )
    before_attempt_timeout: float = flag(
        60, seconds, "SECONDS", "Time for that command, after which it fails with code 124."
    )

    @property
    def re_forms(self) -> bool:
        """Whether the user expects the replica to outlive an attempt."""
        return self.max_restarts > 0 or self.replace_preempted
