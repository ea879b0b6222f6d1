"""Encoding of text and conversations as token ids with a loss mask."""

from __future__ import annotations

import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from dscompat.config.common import TEMPLATE_ARGUMENTS
from dscompat.data.formats.messages import Messages
from dscompat.data.formats.row_images import Image, collect_images
from dscompat.data.formats.rows import Row, Text
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import Completion, ContentSpan, Sample
from dscompat.data.tokenization.chunked_tokenizer import ChunkCache, TokenizedText, convert_to_list, count_common_prefix
from dscompat.data.tokenization.control_tokens import escape_tokens
from dscompat.data.tokenization.conversation import ConversationRenderer, Span, get_turn_weight
from dscompat.data.tokenization.image_encoder import ImageEncoder
from dscompat.data.tokenization.stop_tokens import TurnEndings
from dscompat.data.tokenization.template import PROBE_USER_TURN, ChatTemplate
from dscompat.data.tokenization.truncation import find_contents
from dscompat.data.tokenization.turn_parts import END_THINK, THINK

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Incremented whenever the tokens of any row change, so that a resume can distinguish this from changed data.
RENDERING_VERSION = 3
_NO_SUPERVISED_TOKENS = "no token of the answer is left to train on"
_EMPTY_THINK = re.compile(rf"({THINK})?\s*{END_THINK}\s*")
_MAX_EMPTY_THINK_LENGTH = 24  # tokens
# A prompt may grow to this multiple of max_length, because moving its start requires tokenizing the rest again.
_MAX_PROMPT_LENGTH_FACTOR = 4
# For each role, the message keys that dscompat uses even if the template does not.
_KNOWN_MESSAGE_KEYS = {
    "user": ("images",),
    "assistant": ("reasoning_content", "tool_calls", "weight"),
    "tool": ("name", "tool_call_id"),
}
# Tokenizer attributes that affect the ids and may be missing from the serialized backend.
_TOKENIZER_OPTIONS = ("split_special_tokens", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy")


class RowNote(Enum):
    """A property of a row that is detected during encoding. `DatasetStats` counts the rows with each."""

    CONVERSATION = "conversation"
    TOKENIZED = "tokenized"
    RESTORED = "restored"
    SPLIT = "split"
    CONTROL_TOKENS = "control_tokens"
    CALLS_AS_JSON = "calls_as_json"
    TOOLS_OMITTED = "tools_omitted"
    SYSTEM_OMITTED = "system_omitted"
    IMAGES = "images"
    IMAGE_TOKEN_IN_TEXT = "image_token_in_text"  # in a row without images
    WEIGHTED_CALLS = "weighted_calls"
    NO_PROMPT = "no_prompt"


@dataclass(frozen=True)
class ChatOptions:
    """The settings that decide how conversations are rendered."""

    system: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    max_length: int | None = None  # turns more than this many tokens back are not rendered again for each later turn
    ignores_empty_think: bool = False
    allows_omissions: bool = False  # whether the template may omit tools or a system message, as in runs before 0.2.0


class _Sequence(NamedTuple):
    """The token ids of a prompt and one answer."""

    ids: array[int]
    spans: list[Span]
    answer_offset: int
    find_contents: Callable[[], list[ContentSpan]]
    images: tuple[Image, ...] = ()


class Encoder:
    """Encodes text and conversations with one tokenizer. The `row` arguments supply tools and template variables."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: ChatOptions | None = None, images: ImageEncoder | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.options = options or ChatOptions()
        self.images = images
        self.template = ChatTemplate(tokenizer, self.options.variables, images)
        self.notes: set[RowNote] = set()  # of the current row
        self.unused_keys: set[str] = set()  # the current row's message keys and variables that the template ignores
        self.skipped_tokens = 0  # tokens of the current row's turns that were skipped because of max_length
        self._eos_token: str = tokenizer.eos_token or ""
        self._start_token_id: int = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def reset_row_state(self) -> None:
        self.notes.clear()
        self.unused_keys.clear()
        self.skipped_tokens = 0

    @cached_property
    def turn_endings(self) -> TurnEndings:
        return TurnEndings(self.template)

    def compute_digest(self) -> str:
        """Return a digest of all tokenizer state and options that can affect the token ids."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend:
            tokenizer_state = json.loads(backend.to_str())
            tokenizer_state.pop("truncation"), tokenizer_state.pop("padding")  # set by the most recent tokenizer call
        else:
            tokenizer_state = [tokenizer.get_vocab(), tokenizer.added_tokens_decoder]
        options = [getattr(tokenizer, name, None) for name in _TOKENIZER_OPTIONS]
        digest_inputs = [
            type(tokenizer).__name__,
            tokenizer_state,
            options,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
        ]
        digest_inputs += [repr(self.options), self.images and self.images.digest]
        return hashlib.sha256(json.dumps(digest_inputs, sort_keys=True, default=repr).encode()).hexdigest()

    def encode_sample(self, prompt: Text, *answers: Text, row: Row | None = None, adds_end: bool = True) -> Sample:
        """Encode a sample with one completion per answer. Without `adds_end`, only the template adds end tokens."""
        cache = ChunkCache(self.tokenizer)
        if not prompt and len(answers) > 1:
            self.notes.add(RowNote.NO_PROMPT)
        if isinstance(prompt, str):
            return self._build_sample([self._encode_plain_text(prompt, str(answer), cache) for answer in answers])

        variables = self._get_variables(row)
        history = self._prepare_history(prompt, variables)
        sequences = []
        for answer in answers:
            assert not isinstance(answer, str)
            if any(get_turn_weight(turn) not in (0, 1) for turn in answer):
                raise InvalidFieldError("only sft supports a turn's weight other than 0 or 1")
            if collect_images(answer):
                raise InvalidFieldError("only sft supports an image after the start of the answer")
            turns = history + self._prepare_turns(answer)
            sequence = self._encode_conversation(
                turns, _find_supervised_turns(turns, len(history)), variables, cache, adds_end=adds_end
            )
            if sequence is None:
                raise InvalidFieldError("the chat template rewrites earlier turns, so an answer must be a single turn")
            sequences.append(sequence)
        return self._build_sample(sequences)

    def encode_turns(self, prompt: Text, answer: Text, row: Row | None = None) -> Iterable[Sample]:
        """Encode one sample, or one per turn if the template rewrites previous turns, as for reasoning models."""
        if isinstance(prompt, str):
            return [self.encode_sample(prompt, answer)]
        assert not isinstance(answer, str)
        cache = ChunkCache(self.tokenizer)
        variables = self._get_variables(row)
        history = self._prepare_history(prompt, variables)
        turns = history + self._prepare_turns(answer)
        supervised_indices = _find_supervised_turns(turns, len(history))
        if sequence := self._encode_conversation(turns, supervised_indices, variables, cache):
            return [self._build_sample([sequence])]
        self.notes.add(RowNote.SPLIT)
        return self._iter_turn_samples(turns, supervised_indices, variables, cache)

    def encode_all_tokens(self, prompt: Text, answer: Text, row: Row) -> Sample:
        """Encode a sample in which every rendered token is supervised, except image tokens."""
        images: tuple[Image, ...] = ()
        if isinstance(prompt, str):
            sample = self.encode_sample(prompt, answer)
            ids = sample.prompt + sample.completions[0].ids
        else:
            assert not isinstance(answer, str)
            if any(get_turn_weight(turn) != 1 for turn in answer if turn["role"] == "assistant"):
                raise InvalidFieldError(
                    "a turn has a weight, so not every token can be trained on. Set train_on: answers"
                )
            variables = self._get_variables(row)
            turns = self._prepare_history(prompt, variables) + self._prepare_turns(answer)
            text = self.template.render(turns, variables).removesuffix(self.turn_endings.trailing_header)
            text += self.turn_endings.get_missing_terminator(text, has_calls=bool(turns[-1].get("tool_calls")))
            ids, images = convert_to_list(TokenizedText(text, ChunkCache(self.tokenizer)).ids), collect_images(turns)
        reserved = self.images.reserved_ids if self.images and images else ()
        return Sample(ids[:1], (Completion(ids[1:], [token not in reserved for token in ids[1:]]),), images=images)

    def encode_full_text(self, text: Text) -> list[int]:
        """Encode a complete text for a classifier. Without a chat template, turns are joined with newlines."""
        cache = ChunkCache(self.tokenizer)
        if not isinstance(text, str) and not self.tokenizer.chat_template:
            text = "\n".join(turn["content"] for turn in text)
        if isinstance(text, str):
            return self._encode_plain_text("", text, cache).ids.tolist()
        variables = self._get_variables(None)
        try:  # the same rendering as in reward model training
            renderer = ConversationRenderer(self.template, self.turn_endings, variables, adds_end=False)
            rendered = renderer.render_last_turn(self._prepare_turns(text)).text
        except InvalidFieldError:  # no token is supervised here, so the template may omit content
            rendered = self.template.render(list(map(self._escape_turn, text)), variables)
        return TokenizedText(rendered, cache).ids.tolist()

    def encode_prompt(self, prompt: Text | list[int], row: Row | None = None) -> Sample:
        """Encode a text, a conversation or token ids as a sample without completions."""
        cache = ChunkCache(self.tokenizer)
        if isinstance(prompt, str):
            ids = TokenizedText(prompt, cache).ids
            before, after = self._find_missing_affixes(ids)
            return self._build_prompt_sample(convert_to_list(before + ids + after))
        items: list[Any] = prompt
        if items and isinstance(items[0], int):
            self._check_ids(items)
            return self._build_prompt_sample(items)

        variables = self._get_variables(row)
        history = self._prepare_history(items, variables)
        text = self.template.render(history, variables, add_generation_prompt=True)
        tokens = TokenizedText(text, cache)
        contents = partial(find_contents, self.template, history, variables, text, tokens)
        return Sample(
            convert_to_list(tokens.ids) or [self._start_token_id],
            images=collect_images(history),
            find_contents=contents,
        )

    def encode_pretokenized(self, ids: list[int], mask: list[bool]) -> Sample:
        """Build a sample from a pretokenized row. The first token has no context, so it is never supervised."""
        self._check_ids(ids)
        if not any(mask[1:]):
            raise InvalidFieldError(_NO_SUPERVISED_TOKENS)
        start = mask.index(True, 1)
        return self._build_prompt_sample(ids[:start]).replace_completions(Completion(ids[start:], mask[start:]))

    def _check_ids(self, ids: list[int]) -> None:
        self.notes.add(RowNote.TOKENIZED)
        if max(ids, default=0) >= len(self.tokenizer):
            raise InvalidFieldError(
                f"'input_ids' contains {max(ids)}, but the tokenizer has {len(self.tokenizer)} tokens"
            )

    def _build_prompt_sample(self, ids: list[int]) -> Sample:
        ids = ids or [self._start_token_id]
        return Sample(ids, find_contents=partial(self._get_plain_text_contents, ids[0], len(ids)))

    def _get_plain_text_contents(self, first_token: int, length: int) -> list[ContentSpan]:
        has_bos = first_token == self.tokenizer.bos_token_id or first_token in self._special_affixes[0]
        return [ContentSpan("user", int(has_bos), length)]

    @cached_property
    def _special_affixes(self) -> tuple[array[int], array[int]]:
        """The tokens that the tokenizer adds before and after a text, such as BOS."""
        plain_ids = self.tokenizer.encode("a", add_special_tokens=False)
        special_ids = self.tokenizer.encode("a", add_special_tokens=True)
        prefix_length = special_ids.index(plain_ids[0]) if plain_ids else len(special_ids)
        return array("i", special_ids[:prefix_length]), array("i", special_ids[prefix_length + len(plain_ids) :])

    def _find_missing_affixes(self, ids: array[int]) -> tuple[array[int], array[int]]:
        """Return the tokens that the tokenizer would add before and after `ids`, unless `ids` already has them."""
        before, after = self._special_affixes
        has_start, has_end = ids[: len(before)] == before, ids[len(ids) - len(after) :] == after
        return array("i") if has_start else before, array("i") if has_end else after

    def _encode_plain_text(self, prompt: str, answer: str, cache: ChunkCache) -> _Sequence:
        has_eos = answer.rstrip().endswith(self._eos_token)
        tokens = TokenizedText(prompt + answer + ("" if has_eos else self._eos_token), cache)
        before, after = self._find_missing_affixes(tokens.ids)
        ids = before + tokens.ids + after
        start = max(
            len(before) + tokens.count_tokens_before(len(prompt)), int(len(ids) > 1 and ids[0] == self._start_token_id)
        )
        return _Sequence(
            ids, [Span(start, len(ids))], len(prompt), partial(self._get_plain_text_contents, ids[0], start)
        )

    def _encode_conversation(
        self,
        turns: Messages,
        supervised_indices: list[int],
        variables: dict[str, Any],
        cache: ChunkCache,
        adds_end: bool = True,
    ) -> _Sequence | None:
        """Encode a conversation, or return None if its supervised turns cannot be in one sequence."""
        renderer = ConversationRenderer(self.template, self.turn_endings, variables, adds_end=adds_end)
        rendering = renderer.render(turns, supervised_indices)
        if rendering is None:
            return None
        tokens = TokenizedText(rendering.text, cache)
        if not all(tokens.is_token_boundary(span.stop) for span in rendering.spans):
            return None
        if renderer.has_restored:
            self.notes.add(RowNote.RESTORED)
        spans = [
            Span(tokens.count_tokens_before(start, prompt_ending), tokens.count_tokens_before(stop), weight)
            for start, stop, weight, prompt_ending in rendering.spans
        ]
        contents = partial(
            find_contents, self.template, turns[: supervised_indices[0]], variables, rendering.text, tokens
        )
        return _Sequence(tokens.ids, spans, rendering.spans[0].start, contents, collect_images(turns))

    def _iter_turn_samples(
        self, turns: Messages, supervised_indices: list[int], variables: dict[str, Any], cache: ChunkCache
    ) -> Iterator[Sample]:
        """Yield one sample per supervised turn, lazily, so that each can be truncated before the next is built."""
        user_indices = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        skipped_exchanges = 0
        skipped_tokens = 0
        for index in supervised_indices:
            context_turns = turns[: index + 1]
            if skipped_exchanges:
                context_turns = turns[: user_indices[0]] + turns[user_indices[skipped_exchanges] : index + 1]
                self.skipped_tokens += skipped_tokens
            sequence = self._encode_conversation(context_turns, [len(context_turns) - 1], variables, cache)
            assert sequence
            sample = self._build_sample([sequence])
            yield sample
            exchanges, tokens = self._count_truncated_exchanges(sample, context_turns)
            skipped_exchanges += exchanges
            skipped_tokens += tokens

    def _count_truncated_exchanges(self, sample: Sample, turns: Messages) -> tuple[int, int]:
        """Count the leading exchanges, and their tokens, that truncation removes from all subsequent samples.

        Omitting them from those samples keeps the cost linear in the turn count.
        """
        limit = self.options.max_length
        if (
            sample.images
            or limit is None
            or sample.find_contents is None
            or len(sample.prompt) < _MAX_PROMPT_LENGTH_FACTOR * limit
        ):
            return 0, 0
        starts = [content.start for content in sample.find_contents() if content.role == "user"]
        if len(starts) != sum(turn["role"] == "user" for turn in turns):
            return 0, 0
        # The last exchange does not count, as a template may shorten it once another follows.
        count = sum(starts[-1] - start > limit for start in starts[1:])
        return (count, starts[count] - starts[0]) if count else (0, 0)

    def _build_sample(self, sequences: list[_Sequence]) -> Sample:
        if any(all(span.start >= span.stop for span in sequence.spans) for sequence in sequences):
            raise InvalidFieldError(_NO_SUPERVISED_TOKENS)
        first = sequences[0]
        earliest = min(sequence.spans[0].start for sequence in sequences)
        prompt_length = min([earliest, *(count_common_prefix(first.ids, other.ids) for other in sequences[1:])])
        # Where tokens merge across the end of the prompt, all answers start at the earliest such point.
        same_prompt = len({sequence.answer_offset for sequence in sequences}) == 1
        completions = []
        for sequence in sequences:
            spans = list(sequence.spans)
            if same_prompt:
                spans[0] = spans[0]._replace(start=earliest)
            if self.options.ignores_empty_think:
                spans = [self._skip_empty_think(sequence.ids, span) for span in spans]
            completions.append(_build_completion(sequence.ids, spans, prompt_length))
        if prompt_length == 0:
            return Sample([self._start_token_id], tuple(completions), images=first.images)
        contents = partial(_find_prompt_contents, first.find_contents, prompt_length)
        return Sample(
            convert_to_list(first.ids[:prompt_length]), tuple(completions), images=first.images, find_contents=contents
        )

    def _skip_empty_think(self, ids: array[int], span: Span) -> Span:
        for stop in range(min(span.start + _MAX_EMPTY_THINK_LENGTH, span.stop - 1), span.start, -1):
            if _EMPTY_THINK.fullmatch(self.tokenizer.decode(convert_to_list(ids[span.start : stop]))):
                return span._replace(start=stop)
        return span

    def _get_variables(self, row: Row | None) -> dict[str, Any]:
        row_variables = row.get_chat_template_kwargs() if row else {}
        if reserved := row_variables.keys() & TEMPLATE_ARGUMENTS:
            raise InvalidFieldError(
                f"'chat_template_kwargs' has '{min(reserved)}', which is not a variable of the template"
            )
        self.unused_keys.update(
            f"chat_template_kwargs.{name}" for name in row_variables if not self.template.uses_variable(name)
        )
        if row and (tools := row.get_tools()):
            row_variables["tools"] = escape_tokens(tools, self.template.turn_tokens)
        return self.template.resolve_variables(row_variables)

    def _prepare_history(self, prompt: Messages, variables: dict[str, Any]) -> Messages:
        """Return the prompt's messages as they are passed to the template."""
        self.notes.add(RowNote.CONVERSATION)
        has_system = any(turn["role"] == "system" for turn in prompt[:1])
        if self.options.system and not has_system:
            prompt = [{"role": "system", "content": self.options.system}, *prompt]
            has_system = True
        if has_system and not self.template.supports_system_message:
            self._check_omission(RowNote.SYSTEM_OMITTED, "the system message")
        history = self._prepare_turns(prompt)
        if variables.get("tools") and not self._has_all_tool_names(history, variables):
            self._check_omission(RowNote.TOOLS_OMITTED, "the list of tools, and no message names them")
        return history

    def _has_all_tool_names(self, history: Messages, variables: dict[str, Any]) -> bool:
        has_question = any(turn["role"] == "user" for turn in history)
        text = self.template.render(
            history if has_question else [*history, PROBE_USER_TURN], variables, add_generation_prompt=True
        )
        functions = [tool.get("function", tool) for tool in variables["tools"] if isinstance(tool, dict)]
        names = [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
        return all(name in text or json.dumps(name) in text for name in names)

    def _check_omission(self, note: RowNote, subject: str) -> None:
        if not self.options.allows_omissions:
            raise InvalidFieldError(f"the chat template omits {subject}. Set chat_template_path to another template")
        self.notes.add(note)

    def _prepare_turns(self, turns: Messages) -> Messages:
        template = self.template
        prepared = []
        for index, turn in enumerate(turns):
            if turn.keys() - {"role", "content", "loss"}:
                self._record_unused_keys(turn)
            if index and turn["role"] == "system" and not template.supports_mid_conversation_system_message:
                self._check_omission(RowNote.SYSTEM_OMITTED, "a system message after the first turn")
            turn = self._escape_turn(turn)
            if turn["role"] == "tool" and not template.supports_tool_results:
                raise InvalidFieldError("the chat template does not render tool results. See chat_template_path")
            if turn.get("tool_calls") and not template.supports_tool_calls:
                if template.uses_variable("tool_calls"):
                    raise InvalidFieldError("the chat template fails to render tool calls. See chat_template_path")
                self.notes.add(RowNote.CALLS_AS_JSON)
                turn = _inline_tool_calls(turn)
            prepared.append(turn)
        return prepared

    def _record_unused_keys(self, turn: dict[str, Any]) -> None:
        for key in turn.keys() - {"role", "content", *_KNOWN_MESSAGE_KEYS.get(turn["role"], ())}:
            if not self.template.uses_variable(key):
                self.unused_keys.add(f"{turn['role']}.{key}")

    def _escape_turn(self, turn: dict[str, Any]) -> dict[str, Any]:
        """Escape the control tokens in `turn`, and remove an answer's trailing end token, which the template adds."""
        tokens = self.template.control_tokens if turn["role"] == "tool" else self.template.turn_tokens
        texts = {key: turn[key] for key in ("content", "reasoning_content", "tool_calls", "name") if key in turn}
        if escape_tokens(texts, tokens) == texts:
            return turn
        end_tokens = (*self.turn_endings.stop_words, self._eos_token) if turn["role"] == "assistant" else ()
        if end := next((end for end in end_tokens if end and texts["content"].rstrip().endswith(end)), None):
            texts["content"] = texts["content"].rstrip().removesuffix(end)
        if (escaped := escape_tokens(texts, tokens)) != texts:
            self.notes.add(RowNote.CONTROL_TOKENS)
        return turn | escaped


def _find_supervised_turns(turns: Messages, start_index: int) -> list[int]:
    supervised_indices = [index for index in range(start_index, len(turns)) if get_turn_weight(turns[index])]
    if not supervised_indices:
        raise InvalidFieldError(_NO_SUPERVISED_TOKENS)
    return supervised_indices


def _build_completion(ids: array[int], spans: list[Span], prompt_length: int) -> Completion:
    mask: list[bool] = []
    weights: list[float] | None = [] if any(span.weight != 1 for span in spans) else None
    position = prompt_length
    for start, stop, weight, _ in [*spans, Span(len(ids), len(ids))]:
        start = max(start, position)
        mask += repeat(False, start - position)
        mask += repeat(True, stop - start)
        if weights is not None:
            weights += repeat(0.0, start - position)
            weights += repeat(weight, stop - start)
        position = max(start, stop)
    return Completion(convert_to_list(ids[prompt_length:]), mask, weights=weights)


def _find_prompt_contents(find_all_contents: Callable[[], list[ContentSpan]], prompt_length: int) -> list[ContentSpan]:
    return [
        content._replace(stop=min(content.stop, prompt_length))
        for content in find_all_contents()
        if content.start <= prompt_length
    ]


def _inline_tool_calls(turn: dict[str, Any]) -> dict[str, Any]:
    """Append the tool calls to the content as JSON lines, for a template without tool support."""
    lines = [turn["content"]] if turn["content"].strip() else []
    for call in turn["tool_calls"]:
        function = {key: call["function"][key] for key in ("name", "arguments")}
        lines.append(json.dumps(function, ensure_ascii=False, default=str))
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": "\n".join(lines)}
