"""The entry point for `torchrun --rdzv-backend meshkeeper`.

torch loads it in every process that imports its rendezvous, whichever backend is used. So it is a
package of its own, which imports nothing of Meshkeeper until that backend is chosen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def handler_factory() -> Callable[[Any], Any]:
    return _create_handler


def _create_handler(parameters: Any) -> Any:
    from meshkeeper._agent.rendezvous import create_handler

    return create_handler(parameters)
