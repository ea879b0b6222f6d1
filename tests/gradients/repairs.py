"""Helpers that select the active repairs, and the registry of the scenarios that reproduce faults."""

import logging
from contextlib import contextmanager

import torch

from dscompat import DeepSpeedError
from dscompat.shims import distributed
from dscompat.shims.faults import table

SCENARIOS = {}
WRONG_WEIGHTS = "Tensor-likes are not (close|equal)|wrong weights"


def reproduces(*fault_ids, symptom):
    """Register a scenario that passes with the repair, and without it raises an error that matches `symptom`."""

    def register(scenario):
        SCENARIOS.update(dict.fromkeys(fault_ids, (scenario, symptom)))
        return scenario

    return register


def list_fault_ids():
    return [fault.id for fault in table.FAULTS]


def is_fault_present(fault_id):
    """Return whether the installed release has the fault on this device."""
    device = "cpu" if distributed.get_device().type == "cpu" else "gpu"
    assert fault_id in list_fault_ids()
    return any(fault.id == fault_id and fault.device in (None, device) for fault in table.get_installed_faults())


@contextmanager
def expect_refusal(fault_id, text, error_type=DeepSpeedError):
    """Assert that the block raises `error_type` with `text` if the fault is present, and succeeds otherwise."""
    try:
        yield
    except error_type as error:
        if not (is_fault_present(fault_id) and text in str(error)):
            raise
    else:
        assert not is_fault_present(fault_id), f"{fault_id} is present, but the block raised no error"


def list_fault_ids_except(fault_id):
    """Return all fault ids except those that have the same repair function as `fault_id`."""
    repair_function = next(fault.repair_function for fault in table.FAULTS if fault.id == fault_id)
    return [fault.id for fault in table.FAULTS if fault.repair_function != repair_function]


def has_multiple_cpu_ranks():
    return distributed.get_device().type == "cpu" and torch.distributed.get_world_size() > 1


@contextmanager
def collect_check_warnings():
    """Yield a list that receives the gradient check's warnings, on rank 0."""
    messages = []

    def collect_record(record):
        if "Gradient check failed" in record.getMessage():
            messages.append(record.getMessage())
        return True

    logging.getLogger("dscompat").addFilter(collect_record)
    try:
        yield messages
    finally:
        logging.getLogger("dscompat").removeFilter(collect_record)
