"""Tiny real models with a character tokenizer, and dataset rows for them. Both are identical on every stack."""

import json
import random
import string
from pathlib import Path

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL_TOKENS = ["<pad>", "<end>", "<unk>", "<user>", "<assistant>", "<system>"]
LETTERS = string.ascii_lowercase + " .?"
VOCABULARY_SIZE = len(SPECIAL_TOKENS) + len(LETTERS)
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 32768,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_FAMILY_SIZES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "mixtral": {**_SIZES, "num_local_experts": 8},
    "qwen2_moe": {**_SIZES, **_EXPERTS, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {**_SIZES, **_EXPERTS},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 4},
    "gpt_neox": {key: value for key, value in _SIZES.items() if key not in ("num_key_value_heads", "head_dim")},
}


def save_tokenizer(directory, letters=LETTERS, template=TEMPLATE):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    # The byte-level encoding of a space, for the architectures that rebuild their tokenizer from the vocabulary.
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *letters.replace(" ", "Ġ")])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    split = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    Path(directory).mkdir(parents=True, exist_ok=True)
    tokenizer.save(f"{directory}/tokenizer.json")
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<pad>"}
    tokenizer_config |= {
        "unk_token": "<unk>",
        "chat_template": template,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    Path(directory, "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


class ModelFactory:
    def __init__(self, directory):
        self._directory = directory

    def __call__(self, model_type="llama", seed=0, classifier=False, **overrides):
        """Save the model if it is not saved yet, and return its directory."""
        directory = self._directory / "-".join(
            map(str, (model_type, seed, classifier, *overrides, *overrides.values()))
        )
        if not directory.exists():
            import torch
            import transformers

            tokens = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
            config = transformers.AutoConfig.for_model(
                model_type, **(_FAMILY_SIZES.get(model_type, _SIZES) | tokens | overrides)
            )
            if classifier:
                config.num_labels = int(classifier)
            auto_class_name = "AutoModelForSequenceClassification" if classifier else "AutoModelForCausalLM"
            model, generator = (
                getattr(transformers, auto_class_name).from_config(config),
                torch.Generator().manual_seed(seed),
            )
            with torch.no_grad():
                for param in model.parameters():
                    param.add_(torch.randn(param.shape, generator=generator) * 0.15 - param * (param.dim() > 1))
            model.save_pretrained(directory)
            if model_type == "qwen3_moe":  # transformers 4 reads the number of experts under this name only
                saved_config = json.loads((directory / "config.json").read_text())
                (directory / "config.json").write_text(json.dumps(saved_config | {"num_experts": config.num_experts}))
            save_tokenizer(directory)
        return str(directory)


def make_random_text(rng, max_length, letters=string.ascii_lowercase):
    return "".join(rng.choices(letters, k=rng.randint(2, max_length)))


def make_messages(role, content):
    return [{"role": role, "content": content}]


def make_rows(method, count=11, seed=0):
    """Return rows for `method`. Good answers use the first half of the alphabet, and bad answers the second."""
    rng, records = random.Random(seed), []
    for index in range(count):
        prompt = make_messages("user", make_random_text(rng, 12))
        good, bad = (
            make_messages("assistant", make_random_text(rng, 9, half)) for half in (LETTERS[:13], LETTERS[13:26])
        )
        if method in ("dpo", "rm"):
            records.append({"prompt": prompt, "chosen": good, "rejected": bad})
        elif method == "kto":
            records.append({"prompt": prompt, "completion": good if index % 3 else bad, "label": bool(index % 3)})
        else:
            records.append({"prompt": prompt} | ({"completion": good} if method in ("sft", "gkd") else {"target": "a"}))
    return records


def write_rows(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def share_of_early_letters(completion_ids, **_):
    """Return each completion's fraction of the letters a to m. The runs in tests/samples store this function's name."""
    return [
        sum(len(SPECIAL_TOKENS) <= token < len(SPECIAL_TOKENS) + 13 for token in ids) / len(ids)
        for ids in completion_ids
    ]
