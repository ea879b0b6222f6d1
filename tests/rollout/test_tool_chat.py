"""Test tool call parsing and tool result encoding against each chat template that TRL ships."""

import contextlib
import itertools
import json

import jinja2
import pytest

from dscompat import ModelError
from dscompat.data.tokenization.encoder import Encoder
from dscompat.rollout.tools.chat import ToolChat
from tests.data import chat
from tests.tiers import mark_slow

ARGUMENTS = {
    "code": 'if a < b:\n    print("x, y=1)", {2: [3]})',
    "zip": "75001",
    "count": -7,
    "tags": ["x, y", True, 1.5],
    "options": {"deep": {"k": "v"}, "on": False},
}
_TYPES = {"code": "string", "zip": "string", "count": "integer", "tags": "array", "options": "object"}
_PROPERTIES = {key: {"type": json_type, "description": "It."} for key, json_type in _TYPES.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}}
    for name, parameters in [
        ("run_it", {"type": "object", "properties": _PROPERTIES, "required": []}),
        ("wait", {"type": "object", "properties": {}, "required": []}),
    ]
]
CALLS = [
    {"type": "function", "function": {"name": "run_it", "arguments": ARGUMENTS}},
    {"type": "function", "function": {"name": "wait", "arguments": {}}},
]
QUESTION = [chat.make_user_turn("Is it raining?")]
# One template for each tool call syntax.
DEFAULT_TEMPLATES = [
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "llama3_2",
    "gptoss",
    "glm4moe",
    "gemma4",
    "lfm2_2_5",
    "deepseekv3_v5",
]
DEFAULT_TEMPLATES += ["mistral_medium_3_5", "olmo3_instruct", "deepseekv4_1_flash", "inkling", "muse_spark"]
PREFIXES_WITHOUT_CALLS = """
    cohere gemma. gemma_ gemma3 idefics llama3. llama3_training llama3_1_v2 llava mistral. mistral_training mistral_v
    olmo3_think phi qwen2. qwen2_training qwen2_base qwen2_5_vl smol lfm2. lfm2_training lfm2_v3 deepseek_r1_distill.
    deepseek_r1_distill_v2. deepseekv3_v3.
"""
TEMPLATES_WITH_CALLS = [
    name for name in chat.TEMPLATE_PATHS if not f"{name}.".startswith(tuple(PREFIXES_WITHOUT_CALLS.split()))
]
TEMPLATES = [*DEFAULT_TEMPLATES, *mark_slow(sorted(set(TEMPLATES_WITH_CALLS) - set(DEFAULT_TEMPLATES)))]

pytestmark = pytest.mark.skipif(not chat.TEMPLATE_PATHS, reason="needs TRL's templates")


def encode_turn(encoder, turn):
    """Return the prompt's ids, and the turn's ids as SFT encodes them, up to and including the first stop word."""
    sample = encoder.encode_sample(QUESTION, [turn])
    text = encoder.tokenizer.decode(sample.completions[0].ids)
    stop = min((word for word in encoder.turn_endings.stop_words if word in text), key=text.index)
    return sample.prompt, encoder.tokenizer.encode(text.partition(stop)[0] + stop, add_special_tokens=False)


def parse_text(template, text):
    tokenizer = chat.build_tokenizer(template)
    return ToolChat(Encoder(tokenizer)).parse_reply(tokenizer.encode(text, add_special_tokens=False), [], TOOLS)


def render_conversation(tokenizer, calls, results):
    """Render with transformers only. Some templates require JSON arguments, and some content=None with calls."""
    for serialize, content in itertools.product((dict, json.dumps), ("", None)):
        serialized_calls = [
            {
                **call,
                "id": f"call0000{index}",
                "function": {**call["function"], "arguments": serialize(call["function"]["arguments"])},
            }
            for index, call in enumerate(calls)
        ]
        linked_results = [
            {**result, "tool_call_id": call["id"]} for result, call in zip(results, serialized_calls, strict=True)
        ]
        turns = [*QUESTION, chat.make_assistant_turn(content, tool_calls=serialized_calls), *linked_results]
        with contextlib.suppress(TypeError, jinja2.UndefinedError):
            text = tokenizer.apply_chat_template(turns, tools=TOOLS, add_generation_prompt=True, tokenize=False)
            if text.count(calls[0]["function"]["name"]) > 1:  # the tool's result also contains the name
                return text
    raise AssertionError("The template renders the calls with neither dict nor JSON arguments.")


@pytest.mark.parametrize("template", TEMPLATES)
def test_parsed_calls_and_encoded_results_match_template(template):
    tokenizer = chat.build_tokenizer(template)
    encoder = Encoder(tokenizer)
    tools = ToolChat(encoder)
    is_single_call_only = template.startswith(("llama3", "gptoss"))
    for calls in [CALLS[:1], CALLS[1:]] + ([] if is_single_call_only else [CALLS, CALLS[::-1]]):
        prompt, reply = encode_turn(encoder, chat.make_assistant_turn("", tool_calls=calls))
        assert tools.parse_reply(reply, prompt, TOOLS) == chat.make_assistant_turn("", tool_calls=calls)

        names = [call["function"]["name"] for call in calls]
        results = [{"role": "tool", "name": name, "content": f"Done: {name}."} for name in names]
        observation = tokenizer.decode(tools.encode_results(reply, results, {"tools": TOOLS}))
        conversation = render_conversation(tokenizer, calls, results)
        assert all(result["content"] in observation for result in results)
        assert conversation.endswith(observation)
        # Check that no token is dropped or duplicated between reply and observation.
        # DeepSeek's and OLMo's templates omit the sampled stop token there.
        sampled = tokenizer.decode(reply)
        endings = [sampled[-30:]]
        if template.startswith(("deepseek", "olmo")):
            endings.append(tokenizer.decode(reply[:-1])[-30:])
        assert conversation.removesuffix(observation).endswith(tuple(ending.lstrip() for ending in endings))

    prompt, reply = encode_turn(encoder, chat.make_assistant_turn("It is {dry}.", reasoning_content="Let me see."))
    assert tools.parse_reply(reply, prompt, TOOLS) == chat.make_assistant_turn(
        "It is {dry}.", reasoning_content="Let me see."
    )
    prompt, reply = encode_turn(
        encoder, chat.make_assistant_turn("", tool_calls=CALLS[:1], reasoning_content="Let me see.")
    )
    assert tools.parse_reply(reply, prompt, TOOLS) == chat.make_assistant_turn(
        "", tool_calls=CALLS[:1], reasoning_content="Let me see."
    )
    for length in range(0, len(reply), 3):  # any prefix of a reply parses as a message
        assert tools.parse_reply(reply[:length], prompt, TOOLS)["role"] == "assistant"


@pytest.mark.parametrize(
    "template", ["smollm2", *mark_slow(sorted(set(chat.TEMPLATE_PATHS) - {*TEMPLATES_WITH_CALLS, "smollm2"}))]
)
def test_template_without_tool_calls_is_rejected_with_remedy(template):
    with pytest.raises(ModelError, match=r"does not write tool calls.*chat_template_path"):
        ToolChat(Encoder(chat.build_tokenizer(template)))


WAIT_CALL = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("template", "text", "content", "calls"),
    [
        ("qwen3", f"First.\n{WAIT_CALL}<|im_end|>", "First.", CALLS[1:]),
        ("qwen3", '<tool_call>{"arguments":{},"name":"wait"}</tool_call>', "", CALLS[1:]),
        ("qwen3", f"<think>\nI could say {WAIT_CALL}\n</think>\n\nNo.<|im_end|>", "No.", None),
        ("qwen3", '<tool_call>\n{"name": "wait", "argu<|im_end|>', '<tool_call>\n{"name": "wait", "argu', None),
        ("qwen3", '<tool_call>{"name": 3}</tool_call>', '<tool_call>{"name": 3}</tool_call>', None),
        ("llama3_2", '{"name": "Ada", "age": 36}<|eot_id|>', '{"name": "Ada", "age": 36}', None),
        ("llama3_1", '<|python_tag|>{"name": "wait", "parameters": {}}<|eom_id|>', "", CALLS[1:]),
        ("lfm2_2_5", "Call [wait()] later.<|im_end|>", "Call [wait()] later.", None),
        ("qwen3_coder", "So.<tool_call><function=wait></function></tool_call><|im_end|>", "So.", CALLS[1:]),
    ],
)
def test_parse_reply_handles_noncanonical_and_malformed_calls(template, text, content, calls):
    message = parse_text(template, text)
    assert (message["content"], message.get("tool_calls")) == (content, calls)


def test_encode_results_adds_missing_end_of_turn():
    tokenizer = chat.build_tokenizer("qwen3")
    reply = tokenizer.encode(WAIT_CALL, add_special_tokens=False)
    ids = ToolChat(Encoder(tokenizer)).encode_results(reply, [{"role": "tool", "name": "wait", "content": "ok"}], {})
    assert tokenizer.decode(ids).startswith("<|im_end|>\n<|im_start|>user\n<tool_response>\nok")


# The name follows the arguments, which no syntax inferred from a template supports.
NAME_LAST_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function.arguments | tojson }} to {{ c.function.name }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def test_response_template_parses_otherwise_unsupported_syntax():
    tokenizer = chat.build_tokenizer(NAME_LAST_TEMPLATE)
    with pytest.raises(ModelError, match="response_template"):
        ToolChat(Encoder(tokenizer))
    if not hasattr(tokenizer, "get_response_parser"):
        pytest.skip("this transformers has no response templates")
    calls = {
        "open_pattern": r"<tool_call>(?=.*? to (?P<name>\w+)</tool_call>)",
        "close_pattern": r" to \w+</tool_call>",
    }
    calls |= {"repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": calls, "content": {"close": "<|end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    encoder = Encoder(tokenizer)
    prompt, reply = encode_turn(encoder, chat.make_assistant_turn("So.", tool_calls=CALLS))
    assert ToolChat(encoder).parse_reply(reply, prompt, TOOLS) == chat.make_assistant_turn("So.", tool_calls=CALLS)
