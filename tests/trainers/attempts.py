"""Run a trainer on the ranks, and capture its log text and its result, error or exit code."""

import dataclasses
import hashlib
import logging
from pathlib import Path

from dscompat import CompatError
from tests import ranks
from tests.trainers import runs

ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}
SAVE_EVERY_STEP = {
    "save_strategy": "steps",
    "save_steps": 1,
    "micro_batch_size": 3,
    "deepspeed": runs.make_zero_config(2),
}


@dataclasses.dataclass
class Attempt:
    log_text: str = ""
    error: str | None = None
    exit_code: int | None = None
    result: runs.Result | None = None
    state: object = None


class _LogCapture(logging.Handler):
    def __init__(self, outcome):
        super().__init__()
        self.outcome = outcome

    def emit(self, record):
        self.outcome.log_text += record.getMessage() + "\n"


def train_and_save(trainer):
    trainer.train()
    trainer.save_model()


def attempt_on_current_rank(method, model, directory, action=train_and_save, **settings):
    outcome = Attempt()
    handler = _LogCapture(outcome)
    logging.getLogger("dscompat").addHandler(handler)
    try:
        trainer = runs.build_trainer(method, model, directory, **SAVE_EVERY_STEP | settings)
        outcome.state = trainer.state
        action(trainer)
        outcome.result = runs.collect_result(trainer)
    except CompatError as error:
        outcome.error = str(error)
    except SystemExit as system_exit:
        outcome.exit_code = system_exit.code
    finally:
        logging.getLogger("dscompat").removeHandler(handler)
    return outcome


def attempt_training(*args, size=2, **settings):
    return ranks.run(size, attempt_on_current_rank, *args, **settings)


def complete_training(*args, **settings):
    outcome = attempt_training(*args, **settings)
    assert (outcome.error, outcome.exit_code) == (None, None)
    return outcome


def list_checkpoint_steps(directory):
    return sorted(
        int(path.parent.name.split("-")[1]) for path in Path(directory).glob("checkpoint-[0-9]/manifest.json")
    )


def hash_files(directory):
    """Return the SHA-256 digest of each file, keyed by its relative path."""
    files = [path for path in Path(directory).rglob("*") if path.is_file() and ".dscompat" not in path.parts]
    return {str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
