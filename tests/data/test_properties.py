"""Property tests of loss masks, truncation and load balancing."""

import functools
import tempfile

import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dscompat.data.batching.load_balancing import SampleSize, balance_micro_batches
from dscompat.data.formats.rows import Row
from dscompat.data.sample import Completion, Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.data.tokenization.truncation import truncate_sample
from dscompat.trainers.algorithms.sft import encode_conversation
from tests import tiny

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=200)
QUESTION_ALPHABET, ANSWER_ALPHABET = "abc ", "xyz"
exchanges = st.lists(
    st.tuples(st.text(QUESTION_ALPHABET, max_size=30), st.text(ANSWER_ALPHABET, max_size=30)), min_size=1, max_size=4
)


@functools.cache
def get_encoder():
    with tempfile.TemporaryDirectory() as directory:
        tiny.save_tokenizer(directory)
        return Encoder(transformers.AutoTokenizer.from_pretrained(directory))


@deterministic
@given(exchanges, st.booleans(), st.integers(2, 300), st.sampled_from(["keep_start", "keep_end"]))
def test_only_answers_are_supervised(turns, has_system, max_length, mode):
    messages = tiny.make_messages("system", "abc") * has_system
    for question, answer in turns:
        messages += tiny.make_messages("user", question) + tiny.make_messages("assistant", answer)
    assume(has_system or any(question.strip() for question, _ in turns))  # a row needs a prompt
    (untruncated,) = encode_conversation(Row({"messages": messages}), get_encoder())
    sample = truncate_sample(untruncated, max_length, mode)
    (completion,) = sample.completions
    ids, mask = sample.prompt + completion.ids, [False] * len(sample.prompt) + completion.mask
    supervised = get_encoder().tokenizer.decode(
        [token for token, is_supervised in zip(ids, mask, strict=True) if is_supervised]
    )
    answers = "".join(f"{answer}<end>" for _, answer in turns)
    assert len(ids) == len(mask) == min(max_length, untruncated.length)
    assert not mask[0]
    assert supervised
    assert answers.startswith(supervised)
    assert untruncated.length > max_length or supervised == answers


@deterministic
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 50)), min_size=1, max_size=24), st.integers(1, 6))
def test_balancing_assigns_every_sample_once(shapes, batch_count):
    samples = [Sample([prompt], (Completion.create_supervised([0] * length),)) for prompt, length in shapes]
    capacity = -(-len(samples) // batch_count)
    batches = balance_micro_batches(list(map(SampleSize.from_sample, samples)), batch_count, capacity, 0)
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    assert len(batches) == batch_count
    assert max(map(len, batches)) <= capacity


def test_balancing_equalizes_token_counts():
    samples = [
        Sample([index], (Completion.create_supervised([0] * length),)) for index, length in enumerate((90, 80, 20, 10))
    ]
    assert sorted(balance_micro_batches(list(map(SampleSize.from_sample, samples)), 2, 2, 0)) == [[0, 3], [1, 2]]
