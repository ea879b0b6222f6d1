"""The named turn formats of the `template` setting, which replace a tokenizer's chat template."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value
from dscompat.data.tokenization.template import PROBE_ASSISTANT_TURN, PROBE_USER_TURN, ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REMEDY = "Omit it to use the tokenizer's chat template, or set chat_template_path to a Jinja file."


class TurnFormat(NamedTuple):
    """Format strings, in which {} is the message content and BOS and EOS are the tokenizer's tokens."""

    user: str  # includes the header of the assistant turn
    assistant: str = "{}EOS"
    system: str = "{}"
    start: str = ""
    default_system: str = ""
    has_system_in_question: bool = False
    non_final_assistant: str | None = None  # for assistant turns before the last, if they end differently


def _build_chatml_format(default_system: str = "") -> TurnFormat:
    turn = "<|im_start|>%s\n{}<|im_end|>\n"
    return TurnFormat(turn % "user" + "<|im_start|>assistant\n", "{}<|im_end|>\n", turn % "system", "", default_system)


_BOS_IF_DEFAULT = "BOS, if the tokenizer adds it by default"
_LLAMA3_HEADER = "<|start_header_id|>%s<|end_header_id|>\n\n"
FORMATS = {
    "alpaca": TurnFormat(
        "### Instruction:\n{}\n\n### Response:\n",
        "{}EOS\n\n",
        default_system="Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.\n\n",
    ),
    "chatml": _build_chatml_format(),
    "chatml_helpful": _build_chatml_format("You are a helpful assistant."),
    "deepseek": TurnFormat("User: {}\n\nAssistant:", system="{}\n\n", start="BOS"),
    "deepseek3": TurnFormat("<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>", start="BOS"),
    "default": TurnFormat("Human: {}EOS\nAssistant:", "{}EOS\n", "System: {}EOS\n"),
    "empty": TurnFormat("{}"),
    "gemma": TurnFormat(
        "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n", "{}<end_of_turn>\n", "{}\n\n", "BOS", "", True
    ),
    "llama2": TurnFormat("BOS[INST] {} [/INST]", system="<<SYS>>\n{}\n<</SYS>>\n\n", has_system_in_question=True),
    "llama3": TurnFormat(
        _LLAMA3_HEADER % "user" + "{}<|eot_id|>" + _LLAMA3_HEADER % "assistant",
        "{}<|eot_id|>",
        _LLAMA3_HEADER % "system" + "{}<|eot_id|>",
        "BOS",
    ),
    "mistral": TurnFormat("[INST] {}[/INST]", " {}EOS", "{}\n\n", "BOS", has_system_in_question=True),
    "phi": TurnFormat("<|user|>\n{}<|end|>\n<|assistant|>\n", "{}<|end|>\n", "<|system|>\n{}<|end|>\n"),
    "qwen": _build_chatml_format("You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen3_nothink": _build_chatml_format(),
    "swift_default": TurnFormat(
        "### Human:\n{}\n\n### Assistant:\n",
        system="{}\n\n",
        start=_BOS_IF_DEFAULT,
        default_system="You are a helpful assistant.",
        non_final_assistant="{}\n\n",
    ),
    "vicuna": TurnFormat(
        "USER: {} ASSISTANT:",
        default_system="A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    ),
    "zephyr": TurnFormat(
        "<|user|>\n{}EOS<|assistant|>\n", "{}EOS", "<|system|>\n{}EOS", "", "You are Zephyr, a helpful assistant."
    ),
}


def _build_expression(text: str, content: str = "''") -> str:
    substitutions = {"{}": content, "BOS": "(bos_token or '')", "EOS": "eos_token"}
    parts = filter(None, re.split(r"(\{\}|BOS|EOS)", text))
    return " + ".join(substitutions.get(part) or json.dumps(part, ensure_ascii=False) for part in parts) or "''"


def _build_jinja_template(turn_format: TurnFormat) -> str:
    user_prefix, _, user_suffix = turn_format.user.partition("{}")
    system = f"({_build_expression(turn_format.system, 'instruction')} if instruction else '')"
    leading_system, inline_system = (
        ("''", f"({system} if loop.first else '')") if turn_format.has_system_in_question else (system, "''")
    )
    answer = _build_expression(turn_format.assistant, "message.content")
    if turn_format.non_final_assistant:
        answer += f" if loop.last else {_build_expression(turn_format.non_final_assistant, 'message.content')}"
    default_system = _build_expression(turn_format.default_system)
    user_turn = " + ".join(
        [_build_expression(user_prefix), inline_system, "message.content", _build_expression(user_suffix)]
    )
    return (
        "{% set has_system = messages[0].role == 'system' %}"
        f"{{% set instruction = messages[0].content if has_system else {default_system} %}}"
        f"{{{{ {_build_expression(turn_format.start)} + {leading_system} }}}}"
        "{% for message in (messages[1:] if has_system else messages) %}"
        f"{{% if message.role == 'assistant' %}}{{{{ {answer} }}}}"
        f"{{% else %}}{{{{ {user_turn} }}}}"
        "{% endif %}{% endfor %}"
    )


def _render_probes(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    template = ChatTemplate(tokenizer, {})
    turns = (PROBE_USER_TURN, PROBE_ASSISTANT_TURN, PROBE_USER_TURN, PROBE_ASSISTANT_TURN)
    return [template.render_probe(*turns), template.render_probe({"role": "system", "content": "s"}, *turns)]


def _is_model_family(name: str, model_type: str, model_name: str) -> bool:
    family = re.split("[^a-z]", name)[0][:8]  # maps deepseekr1 to deepseek
    return len(family) > 1 and family in f"{model_type} {Path(model_name).name.lower()}"


def apply_named_template(name: str, tokenizer: PreTrainedTokenizerBase, *, model_type: str, model_name: str) -> None:
    """Set the tokenizer's chat template to the format `name`, unless its template already renders the same text."""
    original_template = tokenizer.chat_template
    if name not in FORMATS:
        if not original_template or not _is_model_family(name, model_type, model_name):
            raise ConfigError(
                f"'template' is {quote_value(name)}, which is not the family of {model_name}, nor one of "
                f"{', '.join(FORMATS)}. {_REMEDY}"
            )
        logger.info(f"'template' is {quote_value(name)}, the model's family, so the tokenizer's chat template is used.")
        return

    original_probes = _render_probes(tokenizer)
    turn_format = FORMATS[name]
    if turn_format.start == _BOS_IF_DEFAULT:
        turn_format = turn_format._replace(start="BOS" if tokenizer.encode("a")[0] == tokenizer.bos_token_id else "")
    named_template = tokenizer.chat_template = _build_jinja_template(turn_format)
    if original_template and _render_probes(tokenizer) == original_probes:
        tokenizer.chat_template = original_template
    elif (
        isinstance(original_template, str) and "tools" in original_template
    ):  # only the original template can render the model's tool calls
        tokenizer.chat_template = f"{{% if tools %}}{original_template}{{% else %}}{named_template}{{% endif %}}"
        logger.warning(f"turns are rendered with 'template' {name}; rows with tools use the tokenizer's chat template.")
    elif original_template:
        logger.warning(f"turns are rendered with 'template' {name}, which differs from the tokenizer's chat template.")
