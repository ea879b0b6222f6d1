"""Collectives on small Python objects, which also work without a process group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch.distributed as dist

from dscompat._support.errors import CompatError, get_error_category

T = TypeVar("T")
# The category and message of an error, as it is sent between ranks.
Failure = tuple[type[CompatError], str]
_group: ContextVar[dist.ProcessGroup | None] = ContextVar("group", default=None)


def get_rank() -> int:
    """Return the global rank, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather_values(value: T) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_group.get())
    return values


def gather_on_rank_zero(value: T) -> list[T]:
    """Return the `value` of every rank on rank 0, and an empty list on the other ranks."""
    values = [value] * get_world_size() if get_rank() == 0 else []
    if get_world_size() > 1:
        dist.gather_object(value, values or None, dst=0, group=_group.get())
    return values


@contextmanager
def use_group(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Run this module's collectives on `group` inside the block. It must contain all ranks; its timeout may differ."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


@contextmanager
def raise_on_all_ranks(
    operation: str = "",
    os_error_category: type[CompatError] = CompatError,
    *,
    gather_failures: Callable[[Failure | None], list[Failure | None]] = all_gather_values,
    build_error: Callable[[type[CompatError], str], CompatError] = lambda category, message: category(message),
) -> Iterator[None]:
    """Raise on all ranks if the block raises a CompatError or an OSError on any, so that no rank is left waiting.

    The block must not contain a collective. All ranks raise the lowest failing rank's message, in the same category.

    Args:
        operation: A description of the block, which prefixes the message of an OSError.
        os_error_category: The category in which an OSError is raised.
        gather_failures: The collective that returns every rank's failure.
        build_error: A function that creates the exception from the category and the message.
    """
    failure: Failure | None = None
    try:
        yield
    except CompatError as error:
        failure = get_error_category(error), str(error)
    except OSError as error:
        failure = os_error_category, f"{operation or 'A file operation'} failed: {error}"
    if first_failure := next(filter(None, gather_failures(failure)), None):
        raise build_error(*first_failure)
