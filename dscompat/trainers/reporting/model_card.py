"""Generation of the model card, and its merge with a card that the user has edited on the Hub."""

from __future__ import annotations

import hashlib
import re
from typing import Any

from huggingface_hub import ModelCardData

from dscompat.trainers.reporting import run_settings

_REPORTED_SETTINGS = ("learning_rate", "lr_scheduler_type", "optim", "max_length", "seed", "beta", "loss_type")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The generated section, with the digests of its text and of the surrounding text.
_GENERATED_SECTION = re.compile(
    r"<!-- dscompat (?P<text_digest>\w+) (?P<outer_digest>\w+) -->\n(?P<text>.*?)<!-- /dscompat -->", re.DOTALL
)


def is_hub_name(name: str | None) -> bool:
    """Return whether `name` has the syntax of a Hub repository name."""
    return bool(name and _HUB_NAME.fullmatch(name))


def _compute_digest(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:12]


def _collect_metrics(history: list[dict[str, Any]], step: int) -> dict[str, object]:
    """Return the evaluation metrics at `step`, and the last training metrics up to `step`."""
    metrics: dict[str, object] = {"steps": step}
    for key in ("loss", "reward", "eval_loss", "eval_reward"):
        first_step = step if key.startswith("eval_") else 0
        values = [entry[key] for entry in history if key in entry and first_step <= entry["step"] <= step]
        metrics[f"last {key}"] = f"{values[-1]:.4g}" if values and values[-1] is not None else None
    return metrics


def render_card(
    run_description: dict[str, Any], history: list[dict[str, Any]], step: int, options: dict[str, Any]
) -> str:
    """Return the model card for the weights of `step`.

    `run_description` is the content of run_settings.json plus `method` and the Hub names `base` and `hub_datasets`.
    `options` has the arguments of TRL's create_model_card.
    """
    name, base, method = options["model_name"], run_description["base"], run_description["method"]
    tags = options.get("tags") or []
    card_data = ModelCardData(
        base_model=base,
        datasets=run_description["hub_datasets"] or None,
        library_name="peft" if run_description["lora"] else "transformers",
        model_name=name,
        tags=["generated_from_trainer", "dscompat", method, *([tags] if isinstance(tags, str) else tags)],
    )
    table_rows = {"rows per step": run_description["rows_per_step"], "precision": run_description["precision"]}
    table_rows |= {key: run_description["settings"].get(key) for key in _REPORTED_SETTINGS} | _collect_metrics(
        history, step
    )
    origin = f" from `{base}`" if base else ""
    if run_description["hub_datasets"]:
        origin += " on " + ", ".join(f"`{dataset}`" for dataset in run_description["hub_datasets"])
    lines = [f"Trained with {method.upper()} by dscompat{origin}.", "", "| | |", "|---|---|"]
    lines += [f"| {key} | {value} |" for key, value in table_rows.items() if value is not None]
    lines += ["", ", ".join(f"{package} {version}" for package, version in run_settings.get_versions().items()), ""]
    header, text = f"---\n{card_data.to_yaml()}\n---\n\n# {name}\n\n", "\n".join(lines)
    return f"{header}<!-- dscompat {_compute_digest(text)} {_compute_digest(header)} -->\n{text}<!-- /dscompat -->\n"


def merge_cards(remote_card: str, generated_card: str) -> str:
    """Return the card that replaces `remote_card`, with the metrics of `generated_card` and the user's edits."""
    remote_section, generated_section = (
        _GENERATED_SECTION.search(remote_card),
        _GENERATED_SECTION.search(generated_card),
    )
    assert generated_section is not None
    if remote_section is None or remote_section["text_digest"] != _compute_digest(remote_section["text"]):
        return remote_card
    prefix, suffix = remote_card[: remote_section.start()], remote_card[remote_section.end() :]
    return (
        generated_card
        if remote_section["outer_digest"] == _compute_digest(prefix + suffix)
        else prefix + generated_section[0] + suffix
    )
