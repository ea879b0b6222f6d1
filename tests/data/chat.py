"""The chat templates that TRL ships, a BPE tokenizer that works with all of them, and message factories."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_TRL_SPEC = importlib.util.find_spec("trl")
TEMPLATE_PATHS = (
    {path.stem: path for path in sorted(Path(_TRL_SPEC.origin).parent.glob("chat_templates/*.jinja"))}
    if _TRL_SPEC
    else {}
)
_CONTROL_TOKEN_PATTERN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]"
)
_ROLE_TOKENS = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
_CORPUS = "The user asks, and the assistant answers.\n\nIt is raining in Paris today.\n\n\n system model think " * 9
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_rain",
            "description": "Tells whether it rains.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]


@functools.cache
def _build_base_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([_CORPUS, "\n\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def build_tokenizer(template):
    """Build a base model's tokenizer for `template`: its EOS token is not the template's end-of-turn token."""
    result = copy.deepcopy(_build_base_tokenizer())
    result.chat_template = (
        TEMPLATE_PATHS[template].read_text(encoding="utf-8") if template in TEMPLATE_PATHS else template
    )
    result.add_tokens(
        sorted({*_CONTROL_TOKEN_PATTERN.findall(result.chat_template), *_ROLE_TOKENS}), special_tokens=True
    )
    result.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return result


def make_user_turn(content):
    return {"role": "user", "content": content}


def make_assistant_turn(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def make_tool_call_turn(content="", cities=("Lisbon",), **fields):
    calls = [{"type": "function", "function": {"name": "get_rain", "arguments": {"city": city}}} for city in cities]
    return make_assistant_turn(content, tool_calls=calls, **fields)


def decode_supervised_tokens(sample, tokenizer, completion_index=0):
    completion = sample.completions[completion_index]
    return tokenizer.decode(
        [token for token, is_supervised in zip(completion.ids, completion.mask, strict=True) if is_supervised]
    )


def decode_sample(sample, tokenizer, completion_index=0):
    return tokenizer.decode(sample.prompt + sample.completions[completion_index].ids)
