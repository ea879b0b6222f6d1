"""The loading of a saved model or adapter into the model of a running engine."""

from __future__ import annotations

import copy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import peft
import torch

from dscompat import gather_params
from dscompat._support import collectives
from dscompat.models.storage.weight_files import (
    ADAPTER_WEIGHT_FILES,
    VALUE_HEAD_FILE,
    Repository,
    WeightFiles,
    load_tensors,
)

if TYPE_CHECKING:
    from peft import PeftModel

    from dscompat.models.wrapper import ModelWrapper


@torch.no_grad()
def load_saved_weights(wrapper: ModelWrapper, directory: Path) -> None:
    """Load the trainable weights from `directory`, which this run has saved. Call on all ranks; rank 0 reads."""
    model = wrapper.model
    is_reader = collectives.get_rank() == 0
    operation = f"Reading {directory}"
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}

    @cache
    def open_files() -> WeightFiles:
        with torch.device("meta"):  # transformers' conversions read the shapes of an unsharded model
            return WeightFiles(Repository(str(directory)), type(model)._from_config(copy.deepcopy(model.config)))

    if isinstance(model, peft.PeftModel):
        with gather_params(list(trained.values()), modifier_rank=0), collectives.raise_on_all_ranks(operation):
            if is_reader:
                _load_adapter(model, directory)
    else:
        for name, param in trained.items():
            with gather_params(param, modifier_rank=0), collectives.raise_on_all_ranks(operation):
                if is_reader:
                    param.copy_(open_files().read(name))

    if wrapper.v_head is not None:
        with gather_params(wrapper.v_head, modifier_rank=0), collectives.raise_on_all_ranks(operation):
            for name, tensor in load_tensors(directory / VALUE_HEAD_FILE).items() if is_reader else ():
                wrapper.get_parameter(name).copy_(tensor)


def _load_adapter(model: PeftModel, directory: Path) -> None:
    weights = load_tensors(directory / ADAPTER_WEIGHT_FILES[0])
    state = model.state_dict(keep_vars=True)
    for name, param in peft.get_peft_model_state_dict(model, state, model.active_adapter, False, False).items():
        param.copy_(weights[name])
