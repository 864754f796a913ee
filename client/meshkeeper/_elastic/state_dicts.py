"""What `commit` and `restore` do to suit torch's conventions for state dicts."""

from __future__ import annotations

import copy
from typing import Any

from .snapshot import is_stateful


def of_stateful_objects(state: Any) -> object:
    """The state with a `state_dict()` in place of each `Stateful` object at its top level.

    That is where torch's checkpoints take them. The state may also be such an object itself.
    """
    if is_stateful(state):
        state = state.state_dict()
    if isinstance(state, dict) and (keys := [key for key in state if is_stateful(state[key])]):
        state = copy.copy(state)
        for key in keys:
            state[key] = state[key].state_dict()
    return state


def complete_optimizers(state: object) -> None:
    """Give an empty state to each parameter that has none, in the results of `get_state_dict`.

    An optimizer has no state for a parameter that has had no gradient yet. `get_state_dict` leaves
    such a parameter out, and `set_state_dict` then refuses the result. To the optimizer, an empty
    state is the same as none.
    """
    visited: set[int] = set()
    pending = [state]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)
            _complete(value)


def _complete(value: object) -> None:
    match value:
        case {"state": dict(states), "param_groups": list(groups)} if states:
            for group in groups:
                match group:
                    case {"params": list(names)}:
                        states.update(
                            {n: {} for n in names if isinstance(n, str) and n not in states}
                        )
