"""A decorator for small, unchanging records, of which the coordinator makes dozens for each rank.

A frozen dataclass sets each field through a call, and so takes four times as long to make. These
are frozen only for the type checker, which all of the source must pass.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

Value = TypeVar("Value")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(field,))
    def value(cls: type[Value]) -> type[Value]: ...

else:
    value = dataclass(slots=True, unsafe_hash=True)
