"""Rows in every supported format are converted to standard messages without losing content."""

import datetime
import decimal
import json
import pickle

import pytest

from dscompat import ConfigError, DataError
from dscompat.data.formats.column_mapping import check_targets
from dscompat.data.formats.column_usage import ColumnUsage
from dscompat.data.formats.messages import SWIFT_TAGS
from dscompat.data.formats.rows import Row
from dscompat.data.formats.typed_json import dump_fields, load_fields
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.io.sources import DatasetSource


def make_turns(role, content, **fields):
    return [{"role": role, "content": content, **fields}]


def make_tool_call(name="rain", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read_rows(records, **options):
    source = DatasetSource(records, **options)
    # Rows may be encoded in another process.
    return [Row(pickle.loads(pickle.dumps(record)), source.tags) for _, record in source.iter_records()]


SYSTEM, USER = make_turns("system", "s"), make_turns("user", "q")
GOOD, BAD = make_turns("assistant", "good"), make_turns("assistant", "bad")
RAIN = {"name": "rain", "parameters": {"type": "object"}}
RAIN_CALL = '{"name": "rain", "arguments": {"city": "Oslo"}}'
TOOL_CALL_TURN = make_turns("assistant", "", tool_calls=[make_tool_call(city="Oslo")])
TOOL_RESULT_TURN = make_turns("tool", "no", name="rain")
LONG_ANSWER = "an answer of some length"


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({"prompt": "q", "input": "more", "completion": "a"}, "q\nmore", "a"),
        ({"prompt": "Add 2+2 now", "input": "2+2", "completion": "a"}, "Add 2+2 now", "a"),
        ({"prompt": "banana", "input": "a", "completion": "a"}, "banana\na", "a"),
        ({"instruction": "q", "context": "more", "response": "good"}, make_turns("user", "q\nmore"), GOOD),
        ({"query": "q", "context": ["one", "two"], "response": "good"}, make_turns("user", "q\none\ntwo"), GOOD),
        ({"instruction": "q", "output": repr(GOOD)}, USER, GOOD),
        ({"instruction": "q", "question": "more", "answer": "good"}, make_turns("user", "q\nmore"), GOOD),
        ({"instruction": "", "input": "q", "output": "good"}, USER, GOOD),
        ({"system_prompt": "s", "question": "q", "response": "good"}, SYSTEM + USER, GOOD),
        ({"System Prompt": "s", "messages": USER + GOOD}, SYSTEM + USER, GOOD),
        ({"text": "q", "completion": "a"}, "q", "a"),
        ({"text": f"Q: q A: {LONG_ANSWER}</s>", "response": LONG_ANSWER}, "", f"Q: q A: {LONG_ANSWER}</s>"),
        ({"text": "a document", "context": "where it is from"}, "", "a document"),
        ({"prompt": "q", "text": "a"}, "q", "a"),
        ({"prompt": "q", "messages": GOOD}, USER, GOOD),
        (
            {"prompt": USER + BAD, "completion": make_turns("user", "r") + GOOD},
            USER + BAD + make_turns("user", "r"),
            GOOD,
        ),
        ({"prompt": SYSTEM + USER, "history": [["q", "bad"]], "completion": GOOD}, SYSTEM + USER + BAD + USER, GOOD),
        ({"conversation": [{"human": "q", "assistant": "good"}]}, USER, GOOD),
        ({"messages": {"role": ["user", "assistant"], "content": ["q", "good"]}}, USER, GOOD),
        ({"chosen": USER + GOOD, "rejected": USER + BAD}, USER, GOOD),
        ({"prompt": '<img src="a.png"> and <img>', "completion": "a"}, '<img src="a.png"> and <img>', "a"),
    ],
)
def test_row_formats_give_prompt_and_answer(record, prompt, answer):
    assert Row(record).get_prompt_and_answer() == (prompt, answer)


@pytest.mark.parametrize("answer", ["answer", "output", "completion", "response", "text", "content"])
def test_swift_converts_plain_prompt_to_messages(answer):
    assert Row({"prompt": "q"}, SWIFT_TAGS).get_prompt() == USER
    assert Row({"prompt": "q", answer: "good"}, SWIFT_TAGS).get_prompt_and_answer() == (USER, GOOD)


@pytest.mark.parametrize(
    ("record", "pair"),
    [
        ({"user_input": "q", "chosen": "good", "rejected": "bad"}, (USER, GOOD, BAD)),
        ({"text": "q", "chosen": "good", "rejected": "bad"}, ("q", "good", "bad")),
        ({"prompt": "", "chosen": USER + GOOD, "rejected": USER + BAD}, (USER, GOOD, BAD)),
        ({"messages": USER + GOOD, "chosen": "good", "rejected": "bad"}, (USER, GOOD, BAD)),
        ({"input": {"messages": USER}, "preferred_output": GOOD, "non_preferred_output": BAD}, (USER, GOOD, BAD)),
        ({"chosen": "It is red", "rejected": "It is blue", "source": "a book"}, ("It is", " red", " blue")),
        ({"chosen": "Human: q AI: a", "rejected": "Human: q AI: b", "x": "y z"}, ("Human: q AI:", " a", " b")),
        ({"chosen": "good", "rejected": "bad", "id": "a1"}, ("", "good", "bad")),
        (
            {"messages": USER + TOOL_CALL_TURN + TOOL_RESULT_TURN + GOOD, "rejected_response": "bad"},
            (USER, TOOL_CALL_TURN + TOOL_RESULT_TURN + GOOD, BAD),
        ),
        (
            {"messages": USER + GOOD, "rejected_messages": USER + TOOL_CALL_TURN + TOOL_RESULT_TURN + BAD},
            (USER, GOOD, TOOL_CALL_TURN + TOOL_RESULT_TURN + BAD),
        ),
    ],
)
def test_row_formats_give_preference_pair(record, pair):
    assert Row(record).get_pair() == pair


@pytest.mark.parametrize(
    ("record", "method", "expected"),
    [
        ({"Frage": "q", "chosen": "good", "rejected": "bad"}, "get_pair", "'Frage' would not be read"),
        ({"task": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}, "get_prompt", "'task' would not be read"),
        (
            {"source": "What is 2+2?", "chosen": "It is 4", "rejected": "It is 5"},
            "get_pair",
            "'source' would not be read",
        ),
        ({"system": "s", "chosen": "good", "rejected": "bad"}, "get_pair", "'prompt' is missing"),
        ({"messages": make_turns("user", " ") + GOOD}, "get_prompt_and_answer", "'messages' has no prompt"),
        (
            {"chosen": make_turns("user", "") + GOOD, "rejected": make_turns("user", "") + BAD},
            "get_pair",
            "'chosen' has no prompt",
        ),
        ({"query": "<image>What?", "image_path": "a.png"}, "get_prompt", "'image_path' may contain the images"),
        ({"prompt": None, "chosen": "It is 4", "rejected": "It is 5"}, "get_pair", "'prompt' is missing or empty"),
        ({"prompt": " \n", "chosen": "good", "rejected": "bad"}, "get_pair", "'prompt' is missing or empty"),
        ({"chosen": GOOD, "rejected": BAD}, "get_pair", "'prompt' is missing"),
        ({"chosen": "good", "rejected": "bad"}, "get_prompt", "'prompt' is missing"),
        ({"messages": GOOD}, "get_prompt", "'prompt' is missing"),
        ({"prompt": "", "question": "q"}, "get_prompt", "'prompt' is empty, and 'question' is not used"),
        (
            {"instruction": "q", "output": "", "answer": "4"},
            "get_prompt_and_answer",
            "'output' is empty, and 'answer' is not used",
        ),
        ({"instruction": "Add", "text": "Task: Add\nDone"}, "get_prompt_and_answer", "'output' is missing"),
        ({"text": "Q: 2+2 A: 4", "answer": "4"}, "get_prompt_and_answer", "may be the prompt or the full text"),
        ({"text": json.dumps(USER + GOOD)}, "get_prompt_and_answer", "'text' contains a conversation"),
        (
            {"query": "<img>a/b.jpg</img>What?", "response": "a"},
            "get_prompt_and_answer",
            "'a/b.jpg' does not exist as a file",
        ),
        ({"messages": make_turns("user", "<audio>Who?"), "audio": "a.wav"}, "get_prompt", "text and images only"),
        ({"messages": make_turns("user", [{"type": "input_audio"}])}, "get_prompt", "text and images only"),
        ({"prompt": repr(USER + GOOD)[:-9], "completion": "a"}, "get_prompt_and_answer", "is truncated"),
        (
            {"messages": USER + make_turns("function_call", "rain()")},
            "get_prompt_and_answer",
            "'messages[1]' must be a tool call",
        ),
        (
            {"messages": USER + make_turns("tool_call", '{"name": "f", "arguments": "{x"}')},
            "get_prompt_and_answer",
            "a JSON object",
        ),
        (
            {"messages": USER + make_turns("assistant", "a", weight="much")},
            "get_prompt_and_answer",
            "'messages[1].weight' must be a num",
        ),
        ({"messages": USER + make_turns("assistant", "a", weight=-1)}, "get_prompt_and_answer", "must be 0 or more"),
        (
            {"messages": USER + make_turns("assistant", "a", loss=False) + make_turns("tool_call", RAIN_CALL)},
            "get_prompt_and_answer",
            "weights",
        ),
        ({"messages": USER, "tools": "a calculator"}, "get_tools", "'tools' must be JSON"),
        ({"messages": USER, "chat_template_kwargs": "off"}, "get_chat_template_kwargs", "must be an object"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "get_ids_and_mask", "Do not shift"),
        (
            {"input_ids": [1, 2, 3], "completion_mask": [0, 1]},
            "get_ids_and_mask",
            "has 2 values, but 'input_ids' has 3",
        ),
        ({"input_ids": [1, -2]}, "get_ids_and_mask", "a list of token ids"),
    ],
)
def test_invalid_row_error_names_cause(record, method, expected):
    with pytest.raises(InvalidFieldError) as exc_info:
        getattr(Row(record), method)()
    assert expected in str(exc_info.value)


@pytest.mark.parametrize("missing_output", [{}, {"output": None}])
def test_row_does_not_fall_back_to_column_unused_by_other_rows(missing_output):
    first, second = read_rows(
        [{"query": "q", "answer": "4", **missing_output}, {"query": "q", "output": "good", "answer": "4"}]
    )
    assert second.get_prompt_and_answer() == (USER, GOOD)
    assert first.get_prompt() == USER
    with pytest.raises(InvalidFieldError, match="'output' is empty"):
        first.get_prompt_and_answer()


def test_rows_of_two_formats_can_be_mixed():
    nulls = dict.fromkeys(("prompt", "completion", "instruction", "output"))
    records = [nulls | {"prompt": "q", "completion": "a"}, nulls | {"instruction": "q", "output": "good"}]
    assert [row.get_prompt_and_answer() for row in read_rows(records)] == [("q", "a"), (USER, GOOD)]


def test_null_system_column_keeps_chat_format():
    records = [{"system": None, "prompt": "q"}, {"system": "s", "prompt": "q"}]
    assert [row.get_prompt() for row in read_rows(records)] == [USER, SYSTEM + USER]


OPENAI_CALL = {"name": "rain", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "function_call", "value": RAIN_CALL}, {"from": "observation", "value": "no"}],
        make_turns("function_call", f"<tool_call>\n[{RAIN_CALL}]\n</tool_call>") + make_turns("observation", "no"),
        make_turns("tool_call", RAIN_CALL) + make_turns("tool_response", "no"),
        make_turns("tool_call", json.loads(RAIN_CALL)) + TOOL_RESULT_TURN,
        make_turns("assistant", None, tool_calls=[{"type": "function", "function": OPENAI_CALL}]) + TOOL_RESULT_TURN,
        make_turns("assistant", None, tool_calls=json.dumps([OPENAI_CALL])) + TOOL_RESULT_TURN,
        make_turns("assistant", None, function_call=OPENAI_CALL) + make_turns("function", "no", name="rain"),
        make_turns("assistant", [{"type": "tool_call", "value": RAIN_CALL}]) + TOOL_RESULT_TURN,
        make_turns("assistant", [{"type": "tool_use", "name": "rain", "input": {"city": "Oslo"}}])
        + make_turns("user", [{"type": "tool_result", "content": "no"}]),
    ],
)
def test_tool_call_formats_are_normalized(turns):
    assert Row({"messages": USER + turns + GOOD}).get_prompt_and_answer(every_turn=True) == (
        USER,
        TOOL_CALL_TURN + TOOL_RESULT_TURN + GOOD,
    )


def test_reasoning_and_parallel_calls_form_one_turn():
    reasoning = "<think>\nhm\n</think>\n\n"
    expected = make_turns("assistant", reasoning, tool_calls=[make_tool_call(city="Oslo")] * 2)
    swift = make_turns("assistant", reasoning) + make_turns("tool_call", RAIN_CALL) * 2
    llama_factory = make_turns("function_call", f"{reasoning}[{RAIN_CALL}, {RAIN_CALL}]")
    assert Row({"messages": USER + swift}).get_prompt_and_answer() == (USER, expected)
    assert Row({"messages": USER + llama_factory}).get_prompt_and_answer() == (USER, expected)


def test_tool_results_are_sorted_in_call_order():
    calls = make_turns("assistant", "", tool_calls=[{"id": "a", **make_tool_call()}, {"id": "b", **make_tool_call()}])
    first, second = make_turns("tool", "1", tool_call_id="a"), make_turns("tool", "2", tool_call_id="b")
    assert Row({"messages": USER + calls + second + first}).get_prompt() == USER + calls + first + second


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": json.dumps([RAIN])},
        {"tools": [json.dumps(RAIN)]},
        {"tools": [{"type": "function", "function": RAIN}]},
        {"tools": [{"type": "function", **RAIN}]},
        {"tools": [{"name": "rain", "input_schema": {"type": "object"}}]},
        {"functions": [RAIN]},
    ],
)
def test_tool_schemas_are_normalized(columns):
    assert Row({"messages": USER, **columns}).get_tools() == [{"type": "function", "function": RAIN}]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            {"content": [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]},
            {"reasoning_content": "r"},
        ),
        (
            {"content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]},
            {"reasoning_content": "r"},
        ),
        ({"thinking": "r"}, {"reasoning_content": "r"}),
        ({"reasoning": "r", "weight": None}, {"reasoning_content": "r"}),
        ({"weight": 0}, {"weight": 0.0}),
        ({"loss": False, "loss_scale": 2}, {"weight": 0.0}),
        ({"loss_scale": 2}, {"weight": 2.0}),
        ({"loss_weight": 0.5}, {"weight": 0.5}),
    ],
)
def test_reasoning_and_weight_fields_are_normalized(turn, expected):
    turns = [*USER, {"role": "assistant", "content": "a", **turn}]
    assert Row({"messages": turns}).get_prompt_and_answer() == (USER, make_turns("assistant", "a", **expected))


@pytest.mark.parametrize("serialize", [json.dumps, repr, lambda turns: repr(turns).replace("}, {", "}\n {")])
def test_serialized_conversations_are_parsed(serialize):
    prompt = SYSTEM + make_turns("user", 'it\'s "q" } { array(nan)\n')
    assert Row({"messages": serialize(prompt + GOOD)}).get_prompt_and_answer() == (prompt, GOOD)
    assert Row({"prompt": serialize(prompt), "completion": serialize(GOOD)}).get_prompt_and_answer() == (prompt, GOOD)
    assert Row({"chosen": serialize(prompt + GOOD), "rejected": serialize(prompt + BAD)}).get_pair() == (
        prompt,
        GOOD,
        BAD,
    )
    assert Row({"prompt": "q", "chosen": serialize(USER + GOOD), "rejected": serialize(USER + BAD)}).get_pair() == (
        USER,
        GOOD,
        BAD,
    )


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2]",
        json.dumps(GOOD[0]),
        '{"role": "admin", "content": "x"}',
        json.dumps(make_turns("user", "hi") + GOOD),
        "[{'role': 'user', ",
    ],
)
def test_json_like_answer_stays_text(text):
    assert Row({"prompt": "Write JSON", "completion": text}).get_prompt_and_answer() == ("Write JSON", text)


def test_prompt_that_quotes_conversation_stays_text():
    text = f"{json.dumps(USER)} Sum this up."
    assert Row({"prompt": text}).get_prompt() == text
    chat = json.dumps(USER + GOOD)
    assert Row({"prompt": chat, "completion": "polite"}).get_prompt_and_answer() == (chat, "polite")


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": [-100, -100, 7]},
        {"completion_mask": "[0, 0, 1]"},
        {"loss_mask": [0, 0, 1]},
        {"completion_mask": [0, 1, 1], "assistant_masks": [1, 0, 1]},
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
    ],
)
def test_tokenized_row_formats_give_ids_and_mask(columns):
    row = Row({"input_ids": [5, 6, 7], **columns})
    assert row.get_ids_and_mask() == ([5, 6, 7], [False, False, True])
    assert row.get_prompt() == [5, 6]


def test_unmasked_input_ids_are_ignored_if_row_has_text():
    assert Row({"input_ids": [5, 6]}).get_ids_and_mask() == ([5, 6], [True, True])
    assert Row({"input_ids": [5, 6], "text": "a"}).get_ids_and_mask() is None


def test_chat_template_kwargs_are_parsed():
    row = Row({"messages": USER, "chat_template_kwargs": '{"enable_thinking": false, "other": null}'})
    assert row.get_chat_template_kwargs() == {"enable_thinking": False}
    assert Row({"messages": USER, "enable_thinking": "FALSE"}).get_chat_template_kwargs() == {"enable_thinking": False}


def test_mapped_columns_override_default_columns():
    record = {"Frage": "q", "prompt": "other", "completion": "other", "best": "good", "input": "other"}
    (row,) = read_rows([record], columns={"frage": "instruction", "best": "output", "input": None})
    assert row.get_prompt_and_answer() == (USER, GOOD)


@pytest.mark.parametrize(
    ("columns", "error_class", "expected"),
    [
        (
            {"Fragge": "prompt"},
            ConfigError,
            "'Fragge', which no row has. The rows have 'Frage', 'b'. Did you mean 'Frage'?",
        ),
        ({"Frage": "promt"}, ConfigError, "Did you mean 'prompt'?"),
        ({"prompt": "Frage"}, ConfigError, "Each key must be a column name in the data"),
        ({"Frage": "prompt", "b": "prompt"}, DataError, "row 1: 'columns' renames both 'Frage' and 'b'"),
    ],
)
def test_invalid_column_mapping_is_rejected(columns, error_class, expected):
    with pytest.raises(error_class) as exc_info:
        read_rows([{"Frage": "q", "b": "c"}], columns=columns)
    assert expected in str(exc_info.value)


def test_column_mapping_accepts_reward_and_peer_columns():
    columns = {"gold": "ground_truth"}
    peer = DatasetSource([{"prompt": "q", "gold": 4}], columns=columns)
    assert read_rows([{"prompt": "q"}, {"prompt": "q", "gold": 4}], columns=columns)[1].columns["ground_truth"] == 4
    assert read_rows([{"prompt": "q"}], columns=columns, peers=(peer,))[0].get_prompt() == "q"
    with pytest.raises(ConfigError, match="not a column that dscompat reads"):
        check_targets(columns, has_rewards=False)


def test_column_usage_reports_every_column():
    record = {"Frage": "q", "output": "a", "answer": "b", "system": "s", "note": None, "label": True}
    first, second = read_rows([record, record | {"output": None, "answer": None}], columns={"Frage": "instruction"})
    first.get_prompt_and_answer()
    second.get_prompt()
    assert second.columns["label"]
    usage, other_usage = ColumnUsage(), ColumnUsage()
    usage.add(first)
    other_usage.add(second)
    usage.merge(ColumnUsage.from_dict(json.loads(json.dumps(other_usage.to_dict()))))
    assert usage.format_lines() == [
        "columns used: 'output' as answer, 'system' as system message, 'Frage' as prompt",
        "columns only passed to the rewards: 'label' (1 of 2 rows)",
        "columns not used: 'answer', 'note' (empty), 'label' (1 of 2 rows)",
    ]


def test_typed_json_round_trip_preserves_types():
    plain = {"a": [1, 2.5, None, "é"], "b": {"c": True}}
    timestamp = datetime.datetime(2024, 1, 2, 3, 4, tzinfo=datetime.timezone.utc)
    typed = {
        "keys": {1: "a", (2, 3): b"\xff"},
        "times": [timestamp, timestamp.date(), timestamp.time(), datetime.timedelta(1, 2, 3)],
        "others": [decimal.Decimal("0.10"), {1, 2}, {"__dscompat_type__": ["bytes", ""]}],
    }
    assert dump_fields(plain) == json.dumps(plain)
    assert load_fields(dump_fields(typed)) == typed
