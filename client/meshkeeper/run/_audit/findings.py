"""The merges that an audit found unsafe, on any rank, and the rules that prevent them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from meshkeeper_proto.model.text import printable

from .._advice import RequestOrigin
from .._rules import Rule, as_text

_REASONS = {
    "threads": "they are used by different threads",
    "order": "their members start collectives on them in different orders",
    "transfers": "their sends and receives could be swapped",
    "timeout": "a timeout on the first is meant to leave the second alone",
}


@dataclass(frozen=True)
class Hazard:
    """Two requests with one identity that must not share a group."""

    reason: str
    sites: tuple[str, str]
    rule: Rule
    """Gives the first of them a lane."""

    @classmethod
    def of(cls, reason: str, leaver: RequestOrigin, other: RequestOrigin | None) -> Hazard:
        sites = leaver.site, other.site if other else "the default group"
        return cls(reason, sites, leaver.rule)

    def __str__(self) -> str:
        return f"{' and '.join(self.sites)}: {_REASONS[self.reason]}"

    def as_json(self) -> dict[str, object]:
        rule = as_text([self.rule]).strip()
        return {"reason": self.reason, "sites": self.sites, "rule": rule}


@dataclass(frozen=True)
class Alias:
    """Two members made one request from different places. A rule for one needs one for both."""

    rules: tuple[Rule, Rule]


Finding = Hazard | Alias


def encode(finding: Finding) -> str:
    return json.dumps(asdict(finding))


def decode(line: str) -> Finding:
    fields = json.loads(line)
    if "rules" in fields:
        return Alias((Rule(**fields["rules"][0]), Rule(**fields["rules"][1])))
    return Hazard(fields["reason"], tuple(fields["sites"]), Rule(**fields["rule"]))


def advised_rules(findings: list[Finding]) -> dict[Rule, str]:
    """Each rule with its reason, in an order that doesn't depend on who found what first."""
    hazards = sorted((found for found in findings if isinstance(found, Hazard)), key=str)
    rules = {hazard.rule: printable(str(hazard), 1000) for hazard in hazards}
    aliases = [set(found.rules) for found in findings if isinstance(found, Alias)]
    while more := {rule for pair in aliases if pair & rules.keys() for rule in pair - rules.keys()}:
        rules |= dict.fromkeys(more, "other ranks make such a request here")
    return dict(sorted(rules.items(), key=lambda item: (item[0].site, item[0].group_desc)))
