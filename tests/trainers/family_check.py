"""Compare one model family's full SFT and LoRA DPO under ZeRO-3, after saving and reloading, with plain PyTorch."""

import contextlib
import io
import json
import math
import re
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import dscompat
from dscompat.models.attention import backend_selection
from tests import devices, ranks, tiny
from tests.trainers import plain, runs

_STEP_COUNT = 2
_LEARNING_RATE = 0.05
_BETA = 0.1


def disable_flex_attention():
    """Disable flex attention, which would be compiled for each family. tests/gpu covers it."""
    candidates = backend_selection.list_candidates(None, dscompat.init_distributed())
    candidates.pop("flex attention", None)
    return mock.patch.object(backend_selection, "list_candidates", lambda *_: candidates)


def _train(method, model, directory, **precision):
    """Train and save. Return the reason why the policy uses padding, or None if it uses packing."""
    settings = {
        "max_steps": _STEP_COUNT,
        "learning_rate": _LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "micro_batch_size": 3,
    }
    settings["trainer_kwargs"] = {"train_dataset": tiny.make_rows(method, runs.ROWS_PER_UPDATE), "eval_dataset": None}
    if method == "dpo":
        settings |= {"beta": _BETA, "adapter": {}}
    with contextlib.redirect_stderr(io.StringIO()) as stderr, disable_flex_attention():
        trainer = runs.build_trainer(method, model, directory, gradient_checkpointing=True, **settings, **precision)
    if method == "dpo":
        trainer.save_model(directory / "start")
    trainer.train()
    assert all(map(math.isfinite, runs.Result(trainer.state.log_history, {}).get_column("grad_norm")))
    trainer.save_model(directory / "end")
    if runs.get_components(trainer).policy.uses_packing:
        return None
    notice = re.search("which is slower: (.*)\\.", stderr.getvalue())
    return notice[1] if notice else "?"


def _try_training(*args, **precision):
    try:
        return "right", _train(*args, **precision)
    except dscompat.CompatError as error:
        return "refused", str(error)


def get_model_class(directory):
    return getattr(transformers, json.loads(Path(directory, "config.json").read_text())["architectures"][0])


def _load_model(directory):
    model, loading_info = get_model_class(directory).from_pretrained(directory, output_loading_info=True)
    assert not loading_info["missing_keys"], loading_info["missing_keys"]
    return model.eval()


def _compute_logps_and_router_loss(model, episode):
    config = model.config.get_text_config()
    coefficient = getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0
    ids = torch.tensor([episode.prompt + episode.ids])
    options = {"output_router_logits": True} if coefficient else {}
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)
    logps = output.logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[len(episode.prompt) - 1 :, 0]
    router_loss = getattr(output, "aux_loss", None)
    return logps, 0 if router_loss is None else coefficient * router_loss


def _compute_sft_loss(model, directory):
    episodes = plain.encode_episodes(directory, tiny.make_rows("sft", runs.ROWS_PER_UPDATE))
    logps, router_losses = zip(*(_compute_logps_and_router_loss(model, episode) for episode in episodes), strict=True)
    return -torch.cat(logps).mean() + sum(router_losses) / len(episodes)


def _compute_dpo_loss(model, directory):
    log_ratios = {}
    router_losses = []
    for side in ("chosen", "rejected"):
        log_ratios[side] = []
        for episode in plain.encode_episodes(directory, tiny.make_rows("dpo", runs.ROWS_PER_UPDATE), side):
            with torch.no_grad(), model.disable_adapter():
                reference, _ = _compute_logps_and_router_loss(model, episode)
            logps, router_loss = _compute_logps_and_router_loss(model, episode)
            log_ratios[side].append(logps.sum() - reference.sum())
            router_losses.append(router_loss)
    margins = torch.stack(log_ratios["chosen"]) - torch.stack(log_ratios["rejected"])
    return -torch.nn.functional.logsigmoid(_BETA * margins).mean() + sum(router_losses) / len(router_losses)


def assert_runs_in_plain_pytorch(directory):
    _compute_sft_loss(_load_model(directory), directory).backward()


def _compute_update_error(model, compute_loss, saved):
    """Return the distance between the weights of `saved` and those from plain SGD, relative to the update's norm."""
    weights = {name: param for name, param in model.named_parameters() if param.requires_grad}
    initial_weights = {name: param.detach().clone() for name, param in weights.items()}
    optimizer = torch.optim.SGD(weights.values(), lr=_LEARNING_RATE)
    for _ in range(_STEP_COUNT):
        optimizer.zero_grad()
        compute_loss().backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()

    def compute_distance(other_weights):
        return torch.cat([(other_weights[name] - param).flatten() for name, param in weights.items()]).norm().item()

    assert compute_distance(initial_weights) > 0, "the expected update has norm 0"
    return compute_distance(dict(saved.named_parameters())) / compute_distance(initial_weights)


def check_family(model, directory):
    """Return the verdict ("right" or "refused"), the reason for padding or rejection, and the maximum update error.

    Raise AssertionError if the trained weights differ from plain PyTorch's.
    """
    verdict, reason = ranks.run(2, _try_training, "sft", model, directory / "sft")
    if verdict == "right":
        verdict, lora_reason = ranks.run(2, _try_training, "dpo", model, directory / "dpo")
    if verdict == "refused":
        return verdict, (reason if not (directory / "sft/end").exists() else lora_reason).replace(model, "It"), None

    assert get_model_class(directory / "sft/end") is get_model_class(model)
    full_model = _load_model(model)
    errors = [
        _compute_update_error(
            full_model, lambda: _compute_sft_loss(full_model, model), _load_model(directory / "sft/end")
        )
    ]
    adapted, saved = (
        peft.PeftModel.from_pretrained(_load_model(model), directory / "dpo" / stage, is_trainable=True).eval()
        for stage in ("start", "end")
    )
    errors.append(_compute_update_error(adapted, lambda: _compute_dpo_loss(adapted, model), saved))
    assert max(errors) < 2e-3, f"the relative update errors of SFT and DPO are {errors}"
    if devices.get_selected() == "gpu":
        verdict, bf16_reason = ranks.run(2, _try_training, "sft", model, directory / "default", bf16=None)
        if verdict == "refused":
            assert "set bf16: false" in bf16_reason, bf16_reason
            with pytest.raises(RuntimeError, match="BFloat16"):  # plain PyTorch fails too
                _load_model(model).bfloat16()(torch.ones(1, 64, dtype=torch.long), use_cache=False)
            return verdict, "its own code fails in bf16, so it needs `bf16: false`", None
        assert (bf16_reason is None) == (reason is None), f"padded in fp32: {reason}; padded in bf16: {bf16_reason}"
    return verdict, reason, max(errors)
