"""What a launch does about a fault, a verdict or a change of nodes, and why. It is one function."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..events import EventKind
from ..facts.diagnosis import Verdict
from ..wording import nodes as wording
from . import causes

DEADLOCK_SECONDS = 30.0
"""How long a cycle of waits may stand, or a job may linger after an operation has timed out."""
FAILURES_IN_A_ROW = 3
SPARES_WAIT_SECONDS = 900.0
"""How long spares wait for more nodes once no node that has had a seat is left."""


class Action(enum.Enum):
    STOP = enum.auto()
    """End all workers. The round is judged once they have ended."""
    RESTART = enum.auto()
    WAIT = enum.auto()
    START = enum.auto()
    """Seat the nodes that are ready, in a new round."""
    FINISH = enum.auto()
    FAIL = enum.auto()
    ADVISE = enum.auto()
    # These three are for workers that run attempts(), of which the others go on.
    REPLACE = enum.auto()
    EVICT = enum.auto()
    RELEASE = enum.auto()
    """Empty the seat of a node that is gone."""


@dataclass(frozen=True, slots=True)
class Step:
    action: Action
    sentence: str = ""
    """To follow the job's name."""
    cause: pb.Cause | None = None
    counts: bool = False
    """Whether its cause counts as one more failure of the launch."""


@dataclass(frozen=True, slots=True)
class Trouble:
    """A verdict other than `healthy`."""

    verdict: Verdict
    seconds: float
    """From the start of the wait."""
    cause: pb.Cause
    seconds_since_timeout: float = 0.0


@dataclass(frozen=True, slots=True)
class Situation:
    launch: stored.StoredLaunch
    seconds: float = 0.0
    """Since its stage began."""
    fault: pb.Cause | None = None
    """The likeliest cause among all that has gone wrong in the round."""
    is_counted: bool = False
    """That fault has been counted as a failure already."""
    trouble: Trouble | None = None
    succeeded: bool = False
    """All workers have exited well."""
    recovers: bool = False
    """The workers run attempts(), and can still go on by themselves."""
    awaits_a_node: bool = False
    """A seated node is still ending its workers, runs its check, or may yet reconnect."""
    ready: int = 0
    """The seated nodes that could start workers."""
    spares: int = 0
    """The others that could."""
    spares_have_gathered: bool = False
    """No more are expected at the moment."""
    has_faster_spare: bool = False
    better_seating: pb.Cause | None = None
    """A launch never waits for a better host, so it may hear of one just after it has started."""
    is_at_checkpoint: bool = True
    """One has just been saved, or the launch knows of none."""
    has_veterans: bool = True
    """A node that has had a seat is left."""
    desertion: pb.Cause | None = None
    """Why none of its nodes is left, if that is so."""


def decide(now: Situation) -> Step | None:
    launch = now.launch
    if now.succeeded:
        return Step(Action.FINISH, "has finished")
    if launch.stage == stored.LAUNCH_STAGE_RUNNING:
        return _while_running(now)
    if now.awaits_a_node:
        return None
    cause, ready = now.fault or launch.cause, now.ready + now.spares
    if cause.kind == causes.GAVE_UP:
        return Step(Action.FAIL, f"ends, because {cause.text}", cause)
    if last := now.desertion:
        return Step(Action.FAIL, f"ends, because {last.text}, and it has no node left", last)
    if launch.stage == stored.LAUNCH_STAGE_STOPPING:
        return _judge(now, cause, Action.RESTART, "restarts its workers")
    if ready >= launch.terms.min_nodes:
        return Step(Action.START)
    if not now.has_veterans and now.seconds >= SPARES_WAIT_SECONDS:
        return Step(Action.FAIL, "ends, because only spares are left, and too few of them", cause)
    if not any(last.kind == EventKind.WAITING.value for last in launch.decisions[-1:]):
        return Step(Action.WAIT, wording.waiting(ready, launch.terms))
    return None


def _while_running(now: Situation) -> Step | None:
    if now.fault and now.recovers:
        if now.fault.kind in causes.OF_NODES:
            return Step(
                Action.RELEASE, f"goes on without a node, because {now.fault.text}", now.fault
            )
        return _judge(now, now.fault, Action.REPLACE, "replaces a worker")
    # A node that was told to leave may be saving a checkpoint, for which it needs the others.
    if now.awaits_a_node:
        return None
    if now.fault:
        return Step(Action.STOP, cause=now.fault)
    if now.better_seating:
        return Step(Action.STOP, cause=now.better_seating)
    if now.trouble and not now.launch.terms.torchrun:
        return _for_trouble(now, now.trouble) or _growth(now)
    return _growth(now)


def _for_trouble(now: Situation, trouble: Trouble) -> Step | None:
    terms = now.launch.terms
    if trouble.verdict is Verdict.SLOW:
        is_due = terms.HasField("replace_slow") and trouble.seconds >= terms.replace_slow
        if is_due and now.has_faster_spare and trouble.cause.node:
            return Step(Action.STOP, cause=trouble.cause)
        return None
    if (
        (terms.HasField("hang_timeout") and trouble.seconds >= terms.hang_timeout)
        or (trouble.verdict is Verdict.MISMATCH and trouble.seconds >= DEADLOCK_SECONDS)
        or trouble.seconds_since_timeout >= DEADLOCK_SECONDS
    ):
        has_culprit = trouble.verdict in (Verdict.STALLED, Verdict.LOST)
        if now.recovers and has_culprit and trouble.cause.HasField("rank"):
            return _judge(now, trouble.cause, Action.EVICT, "replaces a worker")
        return Step(Action.STOP, cause=trouble.cause)
    may_be_a_save = trouble.verdict in (Verdict.STALLED, Verdict.QUIET)
    if terms.HasField("hang_timeout") or now.launch.advised or not may_be_a_save:
        return None
    sentence = (
        f"keeps waiting although {trouble.cause.text}, since a save or a compile looks the same; "
        "with --hang-timeout S, it would restart after a wait of S seconds"
    )
    return Step(Action.ADVISE, sentence, trouble.cause)


def _growth(now: Situation) -> Step | None:
    size = len(now.launch.seats)
    more = min(now.spares, now.launch.terms.max_nodes - size)
    # attempts() grows by itself, with the spare nodes' workers.
    if more <= 0 or now.launch.elastic or now.ready < size:
        return None
    if not (now.spares_have_gathered and now.is_at_checkpoint):
        return None
    return Step(Action.STOP, cause=causes.growth(more))


def _judge(now: Situation, cause: pb.Cause, action: Action, deed: str) -> Step:
    """Go on after a fault, unless the launch is in a crash loop."""
    counts = cause.kind in causes.FAILURES and not now.is_counted
    if counts and (limit := _limit_reached(now.launch, cause)):
        return Step(Action.FAIL, f"ends, because {limit}: {cause.text}", cause, counts)
    return Step(action, f"{deed}, because {cause.text}", cause, counts)


def _limit_reached(launch: stored.StoredLaunch, cause: pb.Cause) -> str:
    """Why one more failure ends the launch. Empty if it doesn't."""
    terms = launch.terms
    if terms.torchrun:
        return ""
    if terms.HasField("max_restarts"):
        is_used_up = launch.failures >= terms.max_restarts
        return f"it has used up --max-restarts {terms.max_restarts}" if is_used_up else ""
    if causes.signature(cause) in launch.exceptions:
        return "the same exception came from the same line twice, with no progress between"
    if launch.failures_in_a_row + 1 >= FAILURES_IN_A_ROW:
        return f"it has failed {FAILURES_IN_A_ROW} times, with no progress between"
    return ""
