"""Sets a node up inside torchrun's launcher, and turns its ending into an exit status."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._torch.patches import elastic_agent
from .agent import Agent
from .node import LaunchEnded, LocalNode, NodeSettings
from .options import LaunchOptions
from .reaper import Reaper


def run_agent(
    options: LaunchOptions,
    addresses: tuple[str, ...],
    started_at: float,
    folder: Path,
    reaper: Reaper,
    upkeep: Callable[[], None] | None,
    is_private: bool,
    sum_up: Callable[[], None],
) -> int:
    """Returns the exit status. `upkeep` is called now and then, on the main thread.

    `sum_up` is called once the workers are gone, before the cause of a failure is printed.
    """
    own_address = options.own_address or ("localhost" if is_private else "")
    meeting = addresses, options.join_seconds, started_at, own_address, options.store_port
    state = pb.NodeState(
        workers=options.config.nproc_per_node,
        role=options.config.role,
        wanted_rank=options.node_rank,
        has_check=bool(options.check),
        phase=pb.NODE_PHASE_CHECKING if options.check else pb.NODE_PHASE_READY,
    )
    os.environ["MESHKEEPER_JOB"] = options.job
    node = LocalNode(NodeSettings(options.job, options.terms, *meeting), state)
    for notice in options.notices:
        node.say(notice)
    options.config.rdzv_configs["node"] = node
    agent = Agent(options, node, folder, reaper, upkeep)

    @record  # As torchrun does, for a scheduler that reads TORCHELASTIC_ERROR_FILE.
    def run() -> None:
        try:
            elastic_agent.run_agent(options.config, options.program, options.arguments, agent.run)
        except LaunchEnded as ending:
            if agent.failures:
                raise ChildFailedError(options.script, agent.failures) from ending
            raise
        finally:
            sum_up()

    try:
        run()
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        node.say(str(error.__cause__))
    except LaunchEnded as ending:
        node.say(str(ending))
    else:
        return options.drain_status if agent.was_drained else 0
    return 1
