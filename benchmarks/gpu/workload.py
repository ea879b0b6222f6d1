"""A random Llama of real proportions, with a tokenizer and rows of real lengths."""

from __future__ import annotations

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests import tiny


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, Any]
    median_tokens: tuple[int, int]  # of a prompt, and of an answer
    new_tokens: int
    bf16: bool


# Llama 3.2 1B's sizes, and the median lengths of LLaMA-Factory's demo set for DPO.
REAL = Workload(
    {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    (170, 330),
    new_tokens=128,
    bf16=True,
)
TINY = Workload(
    {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 300},
    (8, 10),
    new_tokens=4,
    bf16=False,
)
_MAX_TURN_LENGTH = 1000  # so that neither side truncates a row


def _list_words(workload: Workload) -> list[str]:
    return [f"w{index}" for index in range(workload.sizes["vocab_size"] - len(tiny.SPECIAL_TOKENS))]


def save_model(workload: Workload, directory: Path) -> int:
    """Save the model and its tokenizer, and return the parameter count."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tiny.save_tokenizer(directory)
    vocabulary = {word: index for index, word in enumerate([*tiny.SPECIAL_TOKENS, *_list_words(workload)])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(tiny.SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))

    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(**workload.sizes, **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.LlamaForCausalLM(config)
    model.to(torch.bfloat16 if workload.bf16 else torch.float32).save_pretrained(directory)
    return int(model.num_parameters())


def make_rows(workload: Workload, method: str, count: int) -> list[dict[str, Any]]:
    rng, words = random.Random(0), _list_words(workload)

    def make_turn(role: str) -> list[dict[str, str]]:
        median = workload.median_tokens[role == "assistant"]
        length = min(max(2, round(median * rng.lognormvariate(0, 0.8))), _MAX_TURN_LENGTH)
        return tiny.make_messages(role, " ".join(rng.choices(words, k=length)))

    def make_answers(index: int) -> dict[str, Any]:
        if method == "dpo":
            return {"chosen": make_turn("assistant"), "rejected": make_turn("assistant")}
        return {"completion": make_turn("assistant"), "label": index % 2 == 0} if method == "kto" else {}

    return [{"prompt": make_turn("user"), **make_answers(index)} for index in range(count)]
