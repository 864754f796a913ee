"""Counts each intercepted request, under the lane that the rules give it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.distributed import ProcessGroup

from meshkeeper_proto.model.identity import Identity

from ..._arguments.call_sites import call_site
from ..._torch import handles
from ..._torch.patches.interception import GroupRequest, World
from .._advice import RequestOrigin
from .._rules import Rule, without_built_in
from .connections import Connections, MemoryMeter
from .report import AuditReport, uses_gpu
from .survey import Survey


class Auditor:
    """Leaves every request to torch."""

    def __init__(self, rules: Sequence[Rule], report: AuditReport) -> None:
        self._rules = rules
        self._report = report
        self._default: Identity | None = None
        # By group name: a reference would keep a destroyed group's threads and sockets alive.
        self._live: dict[str, Identity] = {}
        self._survey: Survey | None = None
        self._connections = Connections(report)
        self._worlds = itertools.count()
        if report.rules_path:
            report.given_rules = without_built_in(rules)
        report.before_finish = self._finish

    @property
    def answers(self) -> bool:
        return False

    def begin(self, world: World) -> None:
        self._default = world.identity
        self._report.begin_world(world.rank)
        if not self._report.shared:  # Under sharing, the guard follows the groups' use.
            self._survey = Survey(world, next(self._worlds), self._report)

    def end(self) -> None:
        self._live.clear()
        self._end_survey()

    def create(self, request: GroupRequest, stock: Callable[[], ProcessGroup]) -> ProcessGroup:
        rule = self._rule_for(request)
        identity = self._with_lane(request.identity, rule)
        meter = MemoryMeter() if uses_gpu(identity) else None
        origin = RequestOrigin.here(request.group_desc)
        group, built = self._obtain(replace(request, identity=identity), origin, stock)
        self._live[group.group_name] = identity
        self._report.add(
            identity,
            origin.site,
            request.group_desc,
            rule=rule.name if rule else None,
            default=identity == self._default,
            built=group.group_name if built else None,
        )
        if built:
            self._connections.add(handles.shared_group(group), identity, meter)
        if self._survey:
            self._survey.add(group, identity, origin)
        return group

    def created_by_torch(self, reason: str) -> None:
        self._report.add_left_to_torch(call_site(), reason)

    def release(self, group: ProcessGroup) -> bool:
        self._live.pop(group.group_name, None)
        self._report.add_destroyed(group.group_name)
        if self._survey:
            self._survey.destroy(group)
        return False

    def before_destroy(self, group: ProcessGroup | None) -> None:
        self._connections.poll(group)

    def _finish(self) -> None:
        self._connections.poll()
        self._end_survey()

    def _end_survey(self) -> None:
        survey, self._survey = self._survey, None
        if survey:
            survey.end()

    def _obtain(
        self, request: GroupRequest, origin: RequestOrigin, stock: Callable[[], ProcessGroup]
    ) -> tuple[ProcessGroup, bool]:
        """The group, and whether it was built for this request."""
        return stock(), True

    def _rule_for(self, request: GroupRequest) -> Rule | None:
        identity = request.identity
        whole_world = self._default is not None and identity.ranks.size == self._default.ranks.size
        facts = request.group_desc, identity.backend, whole_world
        return next((rule for rule in self._rules if rule.matches(*facts)), None)

    def _with_lane(self, identity: Identity, rule: Rule | None) -> Identity:
        if rule is None or rule.lane == "none":
            return identity
        # All members create and destroy the same groups, so they find the same free lane.
        taken = set(self._live.values()) if rule.lane == "own" else set()
        lanes = (f"{rule.name}#{n}" if n > 1 else rule.name for n in itertools.count(1))
        return next(new for lane in lanes if (new := replace(identity, lane=lane)) not in taken)
