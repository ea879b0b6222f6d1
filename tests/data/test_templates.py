"""Exactly the assistant's turns are supervised, under every chat template that TRL ships."""

import functools

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscompat.data.formats.rows import Row
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization import chunked_tokenizer
from dscompat.data.tokenization.encoder import ChatOptions, Encoder, RowNote
from dscompat.data.tokenization.truncation import truncate_sample
from dscompat.trainers.algorithms.dpo import encode_pair
from dscompat.trainers.algorithms.sft import encode_conversation
from tests.data import chat
from tests.data.chat import (
    decode_sample,
    decode_supervised_tokens,
    make_assistant_turn,
    make_tool_call_turn,
    make_user_turn,
)
from tests.tiers import mark_slow

pytestmark = pytest.mark.skipif(
    "deepseek_r1_distill" not in chat.TEMPLATE_PATHS, reason="this TRL ships no chat templates"
)

DEFAULT_TEMPLATES = [
    name
    for name in ("deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "idefics3", "llama3_1", "phi3", "qwen3")
    if name in chat.TEMPLATE_PATHS
]
TEMPLATES = [*DEFAULT_TEMPLATES, *mark_slow(name for name in chat.TEMPLATE_PATHS if name not in DEFAULT_TEMPLATES)]
TOOL_RESULT = {"role": "tool", "content": "OBSERVED"}
REASONING = "<think>\nPonder\n</think>\n\n"
# Each case has the messages, and the substrings that must be supervised, in order.
CONVERSATIONS = {
    "plain": ([make_user_turn("ASKED"), make_assistant_turn("It is raining")], ["It is raining"]),
    "inline": ([make_user_turn("ASKED"), make_assistant_turn(REASONING + "Sunny")], ["Ponder", "Sunny"]),
    "unopened": ([make_user_turn("ASKED"), make_assistant_turn("Ponder\n</think>\n\nSunny")], ["Ponder", "Sunny"]),
    "field": ([make_user_turn("ASKED"), make_assistant_turn("Sunny", reasoning_content="Ponder")], ["Ponder", "Sunny"]),
    "tags-in-text": (
        [make_user_turn("ASKED"), make_assistant_turn(REASONING + "Write </think> Last")],
        ["Ponder", "Write", "Last"],
    ),
    "turns": (
        [
            make_user_turn("ASKED"),
            make_assistant_turn("One"),
            make_user_turn("ASKED 2"),
            make_assistant_turn("Two"),
            make_user_turn("ASKED 3"),
            make_assistant_turn("Three"),
        ],
        ["One", "Two", "Three"],
    ),
    "reasoned-turns": (
        [
            make_user_turn("ASKED"),
            make_assistant_turn(REASONING + "One"),
            make_user_turn("ASKED 2"),
            make_assistant_turn("Two", reasoning_content="Muse"),
        ],
        ["Ponder", "One", "Muse", "Two"],
    ),
    "call": (
        [make_user_turn("ASKED"), make_tool_call_turn(), TOOL_RESULT, make_assistant_turn("Wet")],
        ["get_rain", "Lisbon", "Wet"],
    ),
    "calls": ([make_user_turn("ASKED"), make_tool_call_turn(cities=("Lisbon", "Porto"))], ["Lisbon", "Porto"]),
    "call-with-all": (
        [make_user_turn("ASKED"), make_tool_call_turn("Checking", reasoning_content="Ponder")],
        ["Ponder", "Lisbon"],
    ),
}
PLAIN_CASES = [name for name in CONVERSATIONS if not name.startswith("call")]


@functools.cache
def get_tokenizer(template):
    return chat.build_tokenizer(template)


@functools.cache
def get_encoder(template):
    return Encoder(get_tokenizer(template))


def encode_messages(template, messages, **columns):
    return list(encode_conversation(Row({"messages": messages, **columns}), get_encoder(template)))


def render_messages(template, messages, **options):
    """Render `messages` with transformers alone. The templates of vision models accept only content blocks."""
    tokenizer = get_tokenizer(template)
    if template.startswith(("idefics", "llava", "smolvlm")):
        messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def assert_supervised(template, samples, messages, expected_parts):
    tokenizer = get_tokenizer(template)
    trained = "".join(decode_supervised_tokens(sample, tokenizer) for sample in samples)
    positions = [trained.index(part) for part in expected_parts]
    assert positions == sorted(positions)
    assert all(turn["content"] in trained for turn in messages if turn.get("tool_calls"))
    assert "ASKED" not in trained
    assert "OBSERVED" not in trained
    answer_count = sum(turn["role"] == "assistant" for turn in messages)
    assert sum(map(trained.count, get_encoder(template).turn_endings.stop_words)) >= answer_count


@pytest.mark.parametrize("template", TEMPLATES)
def test_template_supervises_exactly_the_assistant_turns(template):
    for case in PLAIN_CASES:
        messages, expected_parts = CONVERSATIONS[case]
        assert_supervised(template, encode_messages(template, messages), messages, expected_parts)


@pytest.mark.parametrize("template", TEMPLATES)
def test_plain_turn_tokens_match_transformers(template):
    tokenizer = get_tokenizer(template)
    messages, _ = CONVERSATIONS["turns"]
    last = encode_messages(template, messages)[-1]
    actual = last.prompt + last.completions[0].ids
    expected = tokenizer.encode(render_messages(template, messages), add_special_tokens=False)
    if template.startswith("glm") and "training" not in template:
        expected.append(tokenizer.convert_tokens_to_ids("<|user|>"))
    if template.startswith("llama3_1_v2"):  # this template always appends a generation prompt
        expected = expected[: len(actual)]
    assert actual == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_tool_calls_use_template_format_or_are_rejected(template):
    import trl.chat_template_utils

    has_tools = trl.chat_template_utils.supports_tool_calling(get_tokenizer(template))
    for case in ("call", "calls", "call-with-all"):
        messages, expected_parts = CONVERSATIONS[case]
        try:
            samples = encode_messages(template, messages, tools=chat.TOOLS)
        except InvalidFieldError as error:
            assert case != "call" or not has_tools or "omits the list of tools" in str(error)
            continue
        assert_supervised(template, samples, messages, expected_parts)
        if (
            case == "call" and has_tools and not template.startswith("deepseekv3")
        ):  # these templates take arguments as text
            expected = render_messages(template, messages[:2], tools=chat.TOOLS)
            assert decode_sample(samples[0], get_tokenizer(template)).startswith(expected)


@pytest.mark.parametrize("template", TEMPLATES)
def test_template_prefix_is_not_supervised_if_assistant_is_first(template):
    tokenizer = get_tokenizer(template)
    try:
        render_messages(template, [make_assistant_turn("Hello")])
    except jinja2.TemplateError:
        with pytest.raises(InvalidFieldError, match="rejected the conversation"):
            encode_messages(template, [make_assistant_turn("Hello")])
        return
    (first,) = encode_messages(template, [make_assistant_turn("Hello")])
    (answer,) = encode_messages(template, [make_user_turn("ASKED"), make_assistant_turn("Hello")])
    assert "Hello" in decode_supervised_tokens(first, tokenizer)
    assert decode_supervised_tokens(answer, tokenizer).endswith(
        decode_supervised_tokens(first, tokenizer)
    )  # Qwen3 thinks only after a question


def test_encoder_rejects_template_that_omits_later_system_message():
    turns = [make_user_turn("Q"), make_assistant_turn("A"), {"role": "system", "content": "ZZ"}, make_user_turn("R")]
    assert "ZZ" in get_tokenizer("qwen2_5").decode(Encoder(get_tokenizer("qwen2_5")).encode_prompt(turns).prompt)
    with pytest.raises(InvalidFieldError, match="omits a system message"):
        Encoder(get_tokenizer("gptoss")).encode_prompt(turns)


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("template", ["qwen3", "gptoss", "deepseek_r1_distill"])
def test_skipping_turns_beyond_max_length_preserves_truncated_samples(template, mode):
    messages = [{"role": "system", "content": "Be brief"}]
    for index in range(16):
        messages += [
            make_user_turn(f"Q{index} " * (9 + index % 3 * 20)),
            make_assistant_turn(REASONING + f"A{index} " * 30),
        ]
    results = []
    for max_length in (None, 400):
        encoder = Encoder(get_tokenizer(template), ChatOptions(max_length=max_length))
        samples = list(encode_conversation(Row({"messages": messages}), encoder))
        token_count = sum(sample.token_count for sample in samples) + encoder.skipped_tokens
        results.append(([truncate_sample(sample, 400, mode) for sample in samples], token_count))
    assert encoder.skipped_tokens
    assert results[0] == results[1]


@pytest.mark.parametrize("template", TEMPLATES)
def test_pair_preserves_difference_in_reasoning(template):
    tokenizer = get_tokenizer(template)
    row = {
        "prompt": [make_user_turn("ASKED")],
        "chosen": [make_assistant_turn(REASONING + "Sunny")],
        "rejected": [make_assistant_turn("Sunny")],
    }
    (sample,) = encode_pair(Row(row), get_encoder(template))
    chosen, rejected = (decode_supervised_tokens(sample, tokenizer, index) for index in (0, 1))
    assert "Ponder" in chosen
    assert "Ponder" not in rejected
    assert "Sunny" in chosen
    assert "Sunny" in rejected
    assert "ASKED" in tokenizer.decode(sample.prompt)


@pytest.mark.parametrize("template", TEMPLATES)
def test_end_of_turn_token_matches_trl(template):
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    tokenizer = get_tokenizer(template)
    actual = tokenizer.convert_tokens_to_ids(get_encoder(template).turn_endings.stop_words)
    if template.startswith("glm"):
        assert tokenizer.convert_ids_to_tokens(actual) == ["<|user|>", "<|observation|>"]
    elif template.startswith(("idefics", "llava", "smolvlm", "llama3_1_v2")):
        assert tokenizer.decode(actual) in ("<end_of_utterance>", "</s>", "<|eot_id|>")
    else:
        assert get_chat_template_end_of_turn_token_id(tokenizer) in (*actual, tokenizer.eos_token_id)


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_truncation_removes_only_message_text(template, mode):
    encoder = get_encoder(template)
    question = "".join(f"{index};" for index in range(1500))
    history = [make_user_turn("OLD " * 50), make_assistant_turn("OLDER"), make_user_turn(question)]
    for sample in (encoder.encode_sample(history, [make_assistant_turn("Sunny")]), encoder.encode_prompt(history)):
        template_overhead = len(encoder.encode_prompt([make_user_turn("?")]).prompt)
        truncated = truncate_sample(sample, template_overhead + 200 + template_overhead // 2, mode)
        text = encoder.tokenizer.decode(
            truncated.prompt + [token for answer in truncated.completions for token in answer.ids]
        )
        before, after = render_messages(template, [make_user_turn("ASKED")], add_generation_prompt=True).split("ASKED")
        assert truncated.length == template_overhead + 200 + template_overhead // 2
        assert text.startswith(before)
        kept, _, rest = text.removeprefix(before).rpartition(";")
        assert question.endswith(kept + ";")
        assert rest == after or "Sunny" in rest


@pytest.mark.parametrize(
    ("template", "message", "prompt_suffix", "trained"),
    [
        ("deepseek_r1_distill", make_assistant_turn(REASONING + "A"), "<think>\n", "Ponder\n</think>\n\nA"),
        ("deepseek_r1_distill", make_assistant_turn("A", reasoning_content="R"), "<think>\n", "R\n</think>\n\nA"),
        ("qwen3_8", make_assistant_turn(REASONING + "A"), "assistant\n<think>", "\nPonder\n</think>\n\nA<|im_end|>"),
        (
            "gemma4",
            make_assistant_turn("A", reasoning_content="R"),
            "model\n",
            "<|channel>thought\nR\n<channel|>A<turn|>",
        ),
        ("glm4moe", make_assistant_turn("A"), "<|assistant|>", "\n<think></think>\nA<|user|>"),
        (
            "qwen2_5",
            make_tool_call_turn(),
            "assistant\n",
            '<tool_call>\n{"name": "get_rain", "arguments": {"city": "Lisbon"}}',
        ),
        (
            "gemma3",
            make_tool_call_turn(),
            "model\n",
            '{"name": "get_rain", "arguments": {"city": "Lisbon"}}<end_of_turn>',
        ),
    ],
)
def test_content_omitted_by_template_is_restored(template, message, prompt_suffix, trained):
    (sample,) = encode_messages(template, [make_user_turn("Q"), message])
    tokenizer = get_tokenizer(template)
    assert prompt_suffix + trained in decode_sample(sample, tokenizer)
    assert decode_supervised_tokens(sample, tokenizer).lstrip().startswith(trained.lstrip())


@pytest.mark.parametrize(
    ("before_all", "before_text", "after_text", "prompt"),
    [
        ("'Be brief.' * add_generation_prompt", "''", "''", "Be brief.<|user|>Q</s>"),
        ("''", "'Be brief.' * is_open", "''", "<|user|>Be brief.Q</s>"),
        ("''", "''", "'Be brief.' * is_open", "<|user|>QBe brief.</s>"),
    ],
)
def test_prompt_rewritten_by_template_is_kept_and_not_supervised(before_all, before_text, after_text, prompt):
    template = (
        "{{ BEFORE_ALL }}{% for m in messages %}{% set is_open = loop.last and m.role == 'user' %}"
        "<|{{ m.role }}|>{{ BEFORE }}{{ m.content }}{{ AFTER }}</s>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    template = template.replace("BEFORE_ALL", before_all).replace("BEFORE", before_text).replace("AFTER", after_text)
    (sample,) = encode_messages(template, [make_user_turn("Q"), make_assistant_turn("A")])
    assert get_tokenizer(template).decode(sample.prompt) == prompt + "<|assistant|>"
    assert decode_supervised_tokens(sample, get_tokenizer(template)) == "A</s>"


def test_eos_is_appended_if_template_has_no_end_of_turn():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    samples = encode_messages(
        template, [make_user_turn("Q"), make_assistant_turn("A"), make_user_turn("R"), make_assistant_turn("B")]
    )
    assert [decode_supervised_tokens(sample, get_tokenizer(template)) for sample in samples] == [" A\n</s>", " B\n</s>"]


def test_encoder_rejects_template_that_omits_tool_results():
    with pytest.raises(InvalidFieldError, match="does not render tool results"):
        encode_messages("phi3", CONVERSATIONS["call"][0])


def test_row_overrides_template_variables():
    tokenizer = get_tokenizer("qwen3")
    encoder = Encoder(tokenizer, ChatOptions("Be brief", {"enable_thinking": False}))
    for column, enable_thinking in (({}, False), ({"chat_template_kwargs": {"enable_thinking": True}}, True)):
        sample = encoder.encode_prompt([make_user_turn("Q")], Row({"prompt": [make_user_turn("Q")], **column}))
        messages = [{"role": "system", "content": "Be brief"}, make_user_turn("Q")]
        expected = render_messages("qwen3", messages, add_generation_prompt=True, enable_thinking=enable_thinking)
        assert tokenizer.decode(sample.prompt) == expected


def test_enable_thinking_maps_to_template_variable():
    encoder = Encoder(get_tokenizer("deepseekv3_v5"), ChatOptions(variables={"enable_thinking": True}))
    assert encoder.tokenizer.decode(encoder.encode_prompt([make_user_turn("Q")]).prompt).endswith("<think>")


def test_turn_weights_apply_to_sft_only():
    turns = [
        make_user_turn("Q"),
        make_assistant_turn("A", weight=0),
        make_user_turn("Q"),
        make_assistant_turn("B", weight=0.5),
        make_user_turn("Q"),
        make_assistant_turn("C"),
    ]
    (sample,) = encode_messages("gemma3", turns)
    assert decode_supervised_tokens(sample, get_tokenizer("gemma3")) == "B<end_of_turn>\nC<end_of_turn>\n"
    assert [weight for weight in sample.completions[0].weights if weight] == [0.5] * 3 + [1.0] * 3
    with pytest.raises(InvalidFieldError, match="only sft"):
        encode_pair(Row({"prompt": turns[:1], "chosen": turns[3:4], "rejected": turns[5:]}), get_encoder("gemma3"))


@pytest.mark.parametrize(("text", "is_noted"), [("a<|im_end|>b", True), ("a</s>", True), ("<think> <|im", False)])
def test_control_tokens_in_message_are_noted(text, is_noted):
    encoder = Encoder(get_tokenizer("qwen2_5"))
    encoder.encode_sample([make_user_turn(text)], [make_assistant_turn("A")])
    assert (RowNote.CONTROL_TOKENS in encoder.notes) == is_noted


def test_truncation_keeps_bos_and_system_message():
    tokenizer = get_tokenizer("llama3")
    encoder = get_encoder("llama3")
    plain = truncate_sample(encoder.encode_sample("x" * 99 + "y", "z"), 8, "keep_start")
    assert decode_sample(plain, tokenizer) == "<s>xxxxyz</s>"

    def truncate_prompt(system, question):
        sample = truncate_sample(
            encoder.encode_prompt([{"role": "system", "content": system}, make_user_turn(question)]), 64, "keep_end"
        )
        assert sample.length == 64
        return tokenizer.decode(sample.prompt)

    template_text = render_messages(
        "llama3", [{"role": "system", "content": "S"}, make_user_turn("Q")], add_generation_prompt=True
    )
    long_question = truncate_prompt("S" * 20, "Q" * 99)
    long_system = truncate_prompt("S" * 99, "QQQ")
    assert long_question.count("S") == 20
    assert long_system.count("Q") == 3
    for text in (long_question, long_system):
        assert text.replace("S", "").replace("Q", "") == template_text.replace("S", "").replace("Q", "")


@functools.cache
def build_sentencepiece_tokenizer():
    """Build a tokenizer that prepends a space to its input, and whose tokens may span spaces."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=30, special_tokens=["?", "</s>"], show_progress=False)
    backend.train_from_iterator(["It is raining", "is It", "raining is\n\n"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.randoms(use_true_random=True), st.booleans())
def test_chunked_tokenization_matches_single_call(rng, has_spaces):
    words = ["It", "is", "raining", "\n", "\n\n", "</s>", "雨", *[" ", " ", " ", "  "] * has_spaces]
    text = "".join(rng.choices(words, k=600))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked_tokenizer, "_CHUNK_CHARACTERS", 100)
        patch.setattr(chunked_tokenizer, "_MAX_CHUNK_CHARACTERS", 100)
        for tokenizer in (get_tokenizer("qwen3"), build_sentencepiece_tokenizer()):
            tokenized = chunked_tokenizer.TokenizedText(text, chunked_tokenizer.ChunkCache(tokenizer))
            assert tokenized.ids.tolist() == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_tokenization_cost_is_linear_in_turn_count(template, monkeypatch):
    def measure_input_sizes(turn_count):
        tokenizer = chat.build_tokenizer(template)
        sizes = {"encode": 0, "apply_chat_template": 0}

        def call_and_count(name, function, content, **options):
            sizes[name] += len(content)
            return function(content, **options)

        for name in sizes:
            monkeypatch.setattr(tokenizer, name, functools.partial(call_and_count, name, getattr(tokenizer, name)))
        messages = []
        for index in range(turn_count):
            messages += [make_user_turn(f"It is {index} " * 100), make_assistant_turn(f"{index} raining " * 100)]
        list(encode_conversation(Row({"messages": messages}), Encoder(tokenizer, ChatOptions(max_length=1024))))
        return sizes

    short_sizes, long_sizes = measure_input_sizes(30), measure_input_sizes(120)
    assert long_sizes["encode"] < 5 * short_sizes["encode"]
    assert long_sizes["apply_chat_template"] < 5 * short_sizes["apply_chat_template"]
