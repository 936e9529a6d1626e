"""One node's life, from top to bottom.

1. Meet. `run_replica` assembles the nodes, and calls `_take_part` on each of them.
2. Start. The nodes agree on each child's RANK, and on when it is safe to start the children.
3. Watch. `run_attempt` starts the children and watches them, in a nursery. A policy says what an
   exit means, since that differs between a job and a server. A crash ends in `replica.fail()`.
4. Stop. That cancels `run_attempt` on every node, as a lost node does. Each logs the cause, and
   then gives its children SIGTERM, their grace, and SIGKILL.
5. Restart or exit. If a restart is due, `run_replica` sends `Restarting` and goes back to step 1,
   so every child is replaced. Otherwise it raises, and `run_node` returns the failure.

No restart is due once --max-restarts are spent, and the default is 0. Nor is one due if any node
has ruled it out: because its launcher got a signal, the exit code is one of --no-restart-on, the
command cannot be run at all, or a process has outlived SIGKILL.

The policy makes a `Judgement` of each exit, and the node gathers that child's facts. `blame/` tells
how those become one `Failure`, which every node logs. If it blames the same host as the last one
did, that node steps down, and comes back to step 1 as a spare.
"""

import logging
import os
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from trio_replica import (
    ChildStuck,
    Ended,
    EndingKind,
    Event,
    Listening,
    Member,
    RankLost,
    Replica,
    Restarting,
    StandingBy,
    format_ranks,
    printable,
    run_replica,
)
from trio_replica.launching import from_ranges

from ..plumbing import clip, leaves
from ..wording import name_nodes
from . import hangs
from .attempt import Attempt, Policy, Step
from .blame import verdict
from .blame.facts import Evidence
from .blame.failure import STACKS_QUESTION, Failure, Kind
from .blame.history import HISTORY_QUESTION
from .blame.inquiry import Inquirer
from .blame.observer import Observer
from .children import Children, OpenChild
from .forwarded import may_be_forwarded_here, try_to_lead
from .job import Job
from .job_policy import JobPolicy
from .meeting import Rank
from .outcome import Success, explain, stopped_before, unfinished
from .output.console import Console
from .own_log import OwnLog
from .placement import Placement, agree_on_placement
from .readiness.tally import GaveUp
from .restarts.handover import Handover
from .restarts.leftovers import Leftovers
from .scratch import open_scratch
from .server_policy import ServerPolicy
from .starting import open_starter
from .status import Began, Failed, NodeStatus, State
from .store import Store

if TYPE_CHECKING:
    from .restarts.before_attempt import BeforeAttempt

logger = logging.getLogger("trio_replica.run")

_VERDICT_SECONDS = 0.75  # A frozen leader must not hold up the stop.
_FLUSH_SECONDS = 0.5  # Nor must a slow reader.
_SPARES_SECONDS = 3


class Node:
    """What a node keeps from one attempt to the next."""

    def __init__(
        self, job: Job, console: Console, own_log: OwnLog, rank: Rank, leftovers: Leftovers
    ) -> None:
        self.job = job
        self.console = console
        self.own_log = own_log
        self.rank = rank  # As it was given. The status has the one that it holds now.
        self.logs_for_all = rank == "auto" or job.meeting.logs_for_all(rank)
        self.status = NodeStatus(None if rank == "auto" else rank, job.meeting.rendezvous.nnodes)
        self.leftovers = leftovers
        self.store = Store(job.store_python, job.command)
        self.handover = Handover(job.meeting, job.stopping.grace)
        self.before_attempt: BeforeAttempt | None = None
        self.run_started: int | None = None  # All attempts share it.
        self.warned_of_idle_spares = False
        self.write_report = None
        if job.output.keeps_logs:
            # It is imported now, since our files may have been upgraded before the attempt ends.
            from .blame.report import write_report

            self.write_report = write_report

        self.policy: Policy | None = None  # that of the latest attempt
        self.verdict_is_in = trio.Event()
        self.pending_signals: list[int] = []  # These came while no attempt could act on them.

        self.scope = trio.CancelScope()
        self.outcome: Success | Failure | None = None  # What we end with, if cancelled now.
        self.stuck: Failure | None = None

    def leave(self) -> None:
        """End this launcher alone, as soon as its children are stopped."""
        self.scope.cancel("this node is leaving")

    def leave_with(self, outcome: Success | Failure) -> None:
        if not self.scope.cancel_called:
            self.outcome = outcome
        self.leave()


# 1. Meet


async def run_node(node: Node, addr: str) -> Success | Failure | None:
    """`None` if this node has no outcome of its own, as when it was told to `leave`."""
    job, status = node.job, node.status

    async def join_as(rank: Rank, **changes: Any) -> None:
        while True:
            try:
                await run_replica(
                    partial(_take_part, node, open_child),
                    addr,
                    on_event=partial(_on_event, node),
                    stable_after=partial(_was_stable, node),
                    **job.replica_options(rank) | changes,
                )
            except RankLost as lost:
                attempt = status.current
                if attempt is None or not attempt.inquiry.has_stepped_down:
                    raise
                if lost.final or attempt.requested_stop or attempt.preempted.is_set():
                    raise
                rank, changes = "auto", _become_a_spare(node, attempt.replica, lost)
            else:
                return

    # `open_starter` holds a warm child's block. It is outside `node.scope`, so that a node which
    # leaves still gives that child its grace.
    async with open_starter(job, node.rank, node.console) as open_child:
        try:
            with node.scope:
                if not await may_be_forwarded_here(job):
                    await join_as(node.rank)
                elif not await try_to_lead(job, status, lambda bind: join_as(0, bind=bind)):
                    await join_as("auto")
                if status.current is None:  # The leader has told us of a stop.
                    failure = Failure("the job was stopped before this node could join it")
                    node.outcome = Success.stopped_early if job.serve else failure
        except Exception as error:
            node.outcome = explain(error, job, status)
        finally:
            status.observe(Step.stopping)
    return node.stuck or node.outcome


def _on_event(node: Node, event: Event) -> None:
    match event:
        case Listening():
            node.store.start_early()
        case StandingBy():
            _warn_of_idle_spares(node)
        case Ended(ending=ending):
            node.verdict_is_in.set()
            if ending.kind is EndingKind.FINISHED:
                node.outcome = Success.finished
            elif ending.kind is EndingKind.SHUTDOWN and node.job.serve:
                # That is how a server ends if it is stopped during --before-attempt.
                node.outcome = Success.stopped_early
        case Restarting():
            _on_restarting(node, event)
    node.handover.observe(event)
    node.status.observe(event)
    if node.status.state == State.spare:
        node.handover.was_a_spare()
        node.store.retire()


def _warn_of_idle_spares(node: Node) -> None:
    restarts = node.job.restarts
    if not (restarts.re_forms or restarts.before_attempt or node.warned_of_idle_spares):
        node.warned_of_idle_spares = True
        logger.warning(
            "a spare will never be used, since this job does not re-form; "
            "give every node --max-restarts N or --replace-preempted"
        )


async def _take_part(node: Node, open_child: OpenChild, replica: Replica) -> None:
    """The body of `run_replica`, which calls this each time that the nodes have met."""
    job, began = node.job, time.time()
    with ExitStack() as stack:
        scratch = _try_to_open_scratch(job, stack)
        children = Children(
            job.command.nproc, open_child, job.new_router(node.console), scratch, job.stopping.grace
        )
        policy = _begin(node, replica, children)
        try:
            async with children.open():
                try:
                    placement, not_before = await _prepare(node, policy)
                    await run_attempt(node, policy, placement, not_before)
                finally:
                    await _say_why_we_stop(node, policy.attempt)
            # Leaving that block has stopped the children.
            if replica.ending is None:  # `run_replica` would take that for success, on every node.
                raise RuntimeError("an attempt ended before it had finished or failed")
        except* ChildStuck as group:
            _end_the_job_for_stuck_processes(node, replica, group)
        finally:
            await _record_the_attempt(node, policy.attempt, began)


# 2. Start


def _try_to_open_scratch(job: Job, stack: ExitStack) -> Path | None:
    try:
        return stack.enter_context(open_scratch())
    except OSError as error:
        if job.hangs.hang_timeout is not None:
            logger.warning(
                f"cannot make a temporary folder: {error.strerror}. Stacks and progress files "
                "will not work on this node; set TMPDIR to a folder that can be written"
            )
        return None


def _begin(node: Node, replica: Replica, children: Children) -> Policy:
    job = node.job
    progress = hangs.ProgressMeter(job.hangs, children)
    observer = Observer(
        replica.rank,
        children,
        progress.is_overdue,
        uses_the_hook=not job.hangs.no_stacks,
        serves=job.serve,
    )
    attempt = Attempt(replica, children, observer, progress, job.restarts, node.status.observe)
    node.status.observe(Began(attempt))
    if job.serve:
        node.policy = ServerPolicy(
            attempt, job.serving, logs_for_all=job.meeting.logs_for_all(replica.rank)
        )
    else:
        node.policy = JobPolicy(attempt, job)
    for number in node.pending_signals:
        if attempt.is_live:
            node.policy.on_signal(number)
    return node.policy


async def _prepare(node: Node, policy: Policy) -> tuple[Placement, float]:
    """Return where each child stands, and the time before which none may start.

    That time has passed, unless a node was cut off and its old children may still be running.
    """
    job, attempt, listening = node.job, policy.attempt, node.status.listening
    replica = attempt.replica
    not_before = await node.handover.agree(replica)
    await node.status.history.begin(replica)
    hosts_the_store = await node.store.prepare(leads=replica.is_leader)
    placement = await agree_on_placement(
        replica,
        job.meeting,
        job.command,
        job.needs(hosts_the_store=hosts_the_store),
        listens_everywhere=listening is not None and not listening.host,
        run_started=node.run_started,
    )
    node.run_started = placement.run_started
    await attempt.children.prepare(placement)
    if attempt.children.log_folder:
        await node.own_log.open_in(attempt.children.log_folder.parent)
    await node.leftovers.log_new()
    if placement.any_node_has_before_attempt:
        attempt.announce(Step.before_attempt_began)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(policy.during_before_attempt)
            await trio.sleep_until(not_before)  # A command may clean up after the old children.
            # The store is not open yet, so a check may use MASTER_PORT as it likes.
            await _before_attempt(node).run(replica, replace(placement, has_a_store=False))
            nursery.cancel_scope.cancel()
        attempt.announce(Step.before_attempt_passed)
    node.leftovers.begin(replica.attempt)
    return placement, not_before


def _before_attempt(node: Node) -> "BeforeAttempt":
    from .restarts.before_attempt import BeforeAttempt  # Few jobs need it.

    node.before_attempt = node.before_attempt or BeforeAttempt(
        options=node.job.restarts,
        console=node.console,
        leftovers=node.leftovers,
        count_spares=lambda: node.status.spares.total(),
        grace=node.job.stopping.grace,
        local=node.job.meeting.local,
    )
    return node.before_attempt


# 3. Watch


async def run_attempt(node: Node, policy: Policy, placement: Placement, not_before: float) -> None:
    """Return once every node has finished. A failure on any node cancels this instead."""
    job, attempt, replica = node.job, policy.attempt, policy.attempt.replica
    await trio.lowlevel.checkpoint_if_cancelled()  # Start no child for a replica that has ended.
    members = await replica.members() if replica.is_leader else ()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_start_children, node, attempt, placement, not_before)
            nursery.start_soon(_watch_children, node, policy)
            nursery.start_soon(_watch_for_trouble, node, attempt, placement, members, not_before)
            nursery.start_soon(_watch_readiness, job, attempt)
            nursery.start_soon(policy.watch_preemption)
            nursery.start_soon(attempt.recent_signal.tell_the_others)
            nursery.start_soon(attempt.recent_signal.hear_from_the_others)
            await policy.work()
            if attempt.inquiry.has_trouble:
                await trio.sleep_forever()  # The inquiry ends the attempt.
            await replica.finish()
            nursery.cancel_scope.cancel()
    finally:
        attempt.ready_seconds = max(trio.current_time() - attempt.ready_since, 0)


async def _start_children(
    node: Node, attempt: Attempt, placement: Placement, not_before: float
) -> None:
    """Start them when it is our turn, and then probe them for as long as they run."""
    job, children, progress, checks = node.job, attempt.children, attempt.progress, None
    if job.readiness.has_checks:
        from .readiness.probe import NodeChecks  # A plain job need not load this.

        tell = attempt.tally.set_own_problem
        checks = attempt.readiness_checks = NodeChecks(
            job.readiness, attempt.replica, placement, children, tell
        )
    try:
        with attempt.waiting_to_start:
            await trio.sleep_until(not_before)
            if placement.has_a_store:
                await _open_the_store(node.store, attempt, placement.master_port)
            if checks:
                await checks.before_the_start()  # With --worker-port, the leader starts last.
        if attempt.waiting_to_start.cancel_called or not attempt.is_live:
            attempt.children_done.set()
            return
        attempt.start_was_called = True
        await children.start(lambda rank: attempt.observer.environ(rank) | progress.environ(rank))
        attempt.start_has_returned.set()
        await children.started.wait()
        _log_the_start(attempt, placement)
        if checks is None:
            attempt.tally.set_own_problem(None)
        else:
            with attempt.probing:
                await checks.after_the_start(job.hangs.startup_timeout)
    except GaveUp as error:
        lines = tuple(children.records[0].stderr.last_lines())
        detail = clip(str(error), 2000)
        failure = Failure.on_node(attempt.replica.rank, detail, kind=Kind.probe, lines=lines)
        await attempt.inquiry.raise_alarm(failure)


async def _open_the_store(store: Store, attempt: Attempt, port: int) -> None:
    """The leader opens it, and every node waits for that.

    It opens this late so that no child of a node that was cut off can write to it.
    """
    if attempt.replica.is_leader:
        try:
            store.open(port, partial(attempt.fail, Kind.launcher))
        except OSError as error:
            attempt.fail(
                Kind.launcher,
                f"cannot host PyTorch's store on port {port}: {os.strerror(error.errno or 0)}; "
                "give another port in --master-port or --rdzv-endpoint",
            )
    await attempt.replica.barrier()


def _log_the_start(attempt: Attempt, placement: Placement) -> None:
    rank, launched = attempt.replica.rank, attempt.children.launched()
    pids = [child.pid for child in launched]
    ranks = format_ranks(child.rank for child in launched)
    logger.info(
        f"node {rank} started {launched[0].name} as RANK {ranks} (pid {', '.join(map(str, pids))})",
        extra={"rank": rank, "pids": pids, "master": placement.master_endpoint},
    )


async def _watch_children(node: Node, policy: Policy) -> None:
    """This is where a child's crash is noticed."""
    attempt, children = policy.attempt, policy.attempt.children
    await attempt.start_has_returned.wait()
    for _ in children.records:
        try:
            child = await children.endings.receive()
        except trio.EndOfChannel:
            attempt.fail(Kind.launcher, "the launcher's guardian process died")
            return
        judgement = await policy.judge(child)  # Even an exit with 0 may be a failure.
        if judgement is None:
            continue  # We are stopping the children anyway, so this exit no longer matters.
        remark = judgement.remark
        if judgement.exit_code and child.will_never_run:
            attempt.rule_out_restarts()
            if attempt.restarts.max_restarts:
                remark += "; a restart cannot cure that"
        facts = await attempt.observer.examine_ended(child, judgement.exit_code, remark)
        # Most failures go to the leader, in `_watch_for_trouble`. The child may only be a victim,
        # as of "connection closed by peer", or every RANK may have its error. A SIGKILL leaves no
        # doubt, but only the leader can take a seat from a node.
        at_stake = node.status.history.is_on_probation(attempt.replica.rank, socket.gethostname())
        leaves_no_doubt = facts.is_a_cause and facts.was_killed_from_outside
        needs_the_leader = at_stake or attempt.inquiry.opened.is_set() or not leaves_no_doubt
        if judgement.needs_no_inquiry or not needs_the_leader:
            attempt.fail_with(verdict.blame_child(facts))  # This calls `replica.fail()`.
        else:
            await attempt.inquiry.report_child(facts)
    attempt.children_done.set()


async def _watch_for_trouble(
    node: Node,
    attempt: Attempt,
    placement: Placement,
    members: tuple[Member, ...],
    not_before: float,
) -> None:
    """Failures and hangs go to an inquiry, which the leader conducts."""
    job, replica, progress = node.job, attempt.replica, attempt.progress

    async def inquire() -> None:
        hosts = [member.host for member in members]
        must_give_way = partial(_must_give_way, node, attempt)
        attempt.inquirer = Inquirer(replica, placement.ranks_by_node, hosts, must_give_way)
        nursery.start_soon(replica.answer_questions, partial(_answer, node, attempt.inquirer))
        attempt.fail_with(await attempt.inquirer.wait_for_a_verdict())

    async def hear_of_a_stop() -> None:
        await replica.stop_requested()
        attempt.is_the_last = True

    async def watch_for_a_hang() -> None:
        await trio.sleep_until(not_before)
        detail = await hangs.wait_for_a_hang(replica, job.hangs, progress)
        if detail:
            quiet = progress.seconds_since_progress()
            age = job.hangs.startup_timeout if quiet is None else quiet
            message = f"the job hangs: {detail}"
            failure = Failure(message, kind=Kind.hang, evidence=Evidence.none, age=age)
            await attempt.inquiry.raise_alarm(failure)

    async def watch_for_a_dead_main_thread() -> None:
        facts = await attempt.observer.wait_for_a_dead_main()
        if not attempt.is_winding_down:  # A drain or a save has a limit of its own.
            await attempt.inquiry.report_child(facts)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(attempt.inquiry.take_part)
        nursery.start_soon(watch_for_a_dead_main_thread)
        if replica.is_leader:
            nursery.start_soon(inquire)
            nursery.start_soon(hear_of_a_stop)
        if job.hangs.hang_timeout is not None:
            nursery.start_soon(hangs.answer_the_leader, replica, progress)
            if replica.is_leader:
                nursery.start_soon(watch_for_a_hang)
        await attempt.inquiry.opened.wait()
        attempt.rule_out_restarts_if_signalled()
        attempt.announce(Step.stopping)


async def _answer(node: Node, inquirer: Inquirer, question: str) -> object:
    """For `trio-replica status`."""
    if question == STACKS_QUESTION:
        return msgspec.to_builtins(await inquirer.survey())
    if question == HISTORY_QUESTION:
        return msgspec.to_builtins(node.status.history.with_the_current(node.status.state))
    raise ValueError(f"a launcher answers only {STACKS_QUESTION!r} and {HISTORY_QUESTION!r}")


async def _must_give_way(node: Node, attempt: Attempt, failure: Failure) -> bool:
    """The leader asks this of a verdict, before it announces that."""
    status = node.status

    def has_a_spare() -> bool:
        spares = Counter(host for host, _ in status.spares.elements())
        return bool(spares - status.history.unseated_hosts())

    if not failure.is_alone or not status.history.is_on_probation(failure.node, failure.host):
        return False
    if status.had_spares:  # A host with no GPU may fail before they have all dialled again.
        with trio.move_on_at(attempt.began_at + _SPARES_SECONDS):
            await status.wait_until(has_a_spare)
    return has_a_spare() and not (attempt.is_the_last or attempt.is_final(failure))


async def _watch_readiness(job: Job, attempt: Attempt) -> None:
    tally, logs_for_all = attempt.tally, job.meeting.logs_for_all(attempt.replica.rank)
    is_awaited = job.serve or job.readiness.has_checks
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tally.exchange_news)
        if logs_for_all:
            nursery.start_soon(tally.log_reasons, lambda: not attempt.is_winding_down, is_awaited)
        await tally.wait_until_ready()
        attempt.ready_since = trio.current_time()
        attempt.announce(Step.ready)
        if logs_for_all and is_awaited and not attempt.is_winding_down:
            logger.info("every node is ready")


# 4. Stop


async def _say_why_we_stop(node: Node, attempt: Attempt) -> None:
    """This comes before the children's SIGTERM, and so before they say anything of their own."""
    replica = attempt.replica
    node.status.observe(Step.stopping)
    if replica.ending is None or replica.ending.kind in (EndingKind.FINISHED, EndingKind.SHUTDOWN):
        return
    attempt.rule_out_restarts_if_signalled()
    with trio.move_on_after(_VERDICT_SECONDS, shield=True):
        await node.verdict_is_in.wait()  # Another node may have failed before we did.
    if replica.loss is not None:
        node.outcome = failure = Failure.from_loss(replica.loss, node.job.meeting.silence_timeout)
        if node.logs_for_all:
            failure.log("stopping: ", in_full=False)
            if (got := attempt.signal_before_failure) and node.job.restarts.re_forms:
                logger.warning(f"no restart follows, since {got} within --grace")
        with trio.move_on_after(_FLUSH_SECONDS, shield=True):
            await node.console.stderr.flush()


def _end_the_job_for_stuck_processes(node: Node, replica: Replica, group: BaseException) -> None:
    """A process that outlives SIGKILL may hold its GPUs and ports, so none must start beside it.

    We find out long after the verdict, when the other nodes are already waiting to re-form. If this
    node just left, they would wait out their timeout, or restart with a new launcher on this host.
    So it reports a final failure, which `run_replica` passes on to them even then.
    """
    details = "\n".join(map(str, leaves(group)))
    node.stuck = Failure.on_node(replica.rank, details)
    Failure.on_node(replica.rank, details.replace("\n", " ")).announce(replica, final=True)


async def _record_the_attempt(node: Node, attempt: Attempt, began: float) -> None:
    job, replica, children = node.job, attempt.replica, attempt.children
    attempt.observer.note_last_words()
    node.leftovers.end(replica.attempt)
    if node.write_report is None or children.log_folder is None:
        return
    failure = node.outcome if isinstance(node.outcome, Failure) else node.stuck
    failure = failure or unfinished(replica, sys.exception())
    with trio.CancelScope(shield=True):
        await node.write_report(
            children, failure, began, serves=job.serve, max_restarts=job.restarts.max_restarts
        )


def log_own_children(status: NodeStatus, first: Failure) -> None:
    """The account of a failure is brief, and was made before our SIGTERM. These add to it."""
    for child in status.launched():
        may_be_quoted = first.node is None or first.node == status.rank
        is_shown_below = may_be_quoted and tuple(child.last_words) == first.lines
        logger.info(
            f"on node {status.rank}, {child.describe()}",
            extra={
                "rank": status.rank,
                "pid": child.pid,
                "returncode": child.returncode,
                "lines": [] if is_shown_below else child.last_words,
            },
        )


# 5. Restart or exit


def _was_stable(node: Node) -> bool:
    """If so, `run_replica` restores the restarts that were spent."""
    attempt = node.status.current
    return attempt is not None and attempt.ready_seconds >= node.job.restarts.stable_after


def _on_restarting(node: Node, event: Restarting) -> None:
    """`run_replica` is about to pause, and then to meet the others again."""
    if not isinstance(event.error, RankLost):
        raise event.error  # The launcher's own trouble, which another attempt would not cure.
    status = node.status
    failure = Failure.from_loss(event.error, node.job.meeting.silence_timeout)
    # Nodes that have given notice were preempted, unless they were found unfit.
    leaving, unchecked = event.error.leaving, failure.kind == Kind.before_attempt
    preempted = () if unchecked or failure.gives_up_its_seat else leaving
    status.observe(Failed(failure, for_a_preemption=bool(preempted)))
    # The next attempt need not wait for nodes whose children are known to have gone. No node has
    # started any until all have passed --before-attempt.
    childless = {status.rank or 0, *from_ranges(failure.stopped)}
    node.handover.attempt_failed(range(status.nnodes) if unchecked else childless)
    node.policy, node.outcome, node.verdict_is_in = None, None, trio.Event()

    log_own_children(status, failure)
    if node.logs_for_all and not failure.orderly:  # In an orderly end, nothing has gone wrong.
        failure.log("first failure: ")
    if node.pending_signals:
        node.leave_with(stopped_before(node.pending_signals[0], "re-formed", serve=node.job.serve))
    elif node.logs_for_all:
        text = _describe_restart(event, leaving, failure)
        logger.warning(text, extra={"attempt": event.attempt, "preempted": preempted})


def _become_a_spare(node: Node, replica: Replica, lost: RankLost) -> dict[str, Any]:
    """This node has given up its seat. Return the terms on which it joins again."""
    restarts = node.job.restarts.max_restarts
    _on_event(node, Restarting(replica.attempt + 1, replica.restarts, restarts, 0, lost))
    # With a replica on which we gave notice, we are the last in line for any seat.
    return {"previous": replica, "timeout": node.job.replica_options("auto")["restart_timeout"]}


def _describe_restart(event: Restarting, leaving: tuple[int, ...], failure: Failure) -> str:
    if not leaving:
        return f"restart {event.restart} of {event.max_restarts}"
    if failure.gives_up_its_seat:
        return (
            f"{printable(failure.host or '')} has caused two failures in a row, so a spare takes "
            f"its seat as node {failure.node}; no restart is spent"
        )
    who = f"the {'unfit' if failure.kind == Kind.before_attempt else 'preempted'} "
    who += name_nodes(leaving)
    text = f"re-forming to replace {who}; no restart is spent"
    if 0 in leaving:
        text += ". A spare cannot lead, so a new launcher must start at the leader's address"
    return text


def spent_its_restarts(node: Node) -> bool:
    """Whether --max-restarts is why no restart followed, for the supervisor's last words."""
    attempt = node.status.current
    if attempt is None or attempt.requested_stop or _was_stable(node):
        return False
    is_final = attempt.replica.loss is not None and attempt.replica.loss.final
    return not is_final and 0 < node.job.restarts.max_restarts <= node.status.restarts_spent
