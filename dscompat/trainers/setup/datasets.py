"""Loading a run's tokenizer and tokenizing its datasets, before any model is loaded."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dscompat._support.errors import (
    ConfigError,
    DataError,
    ModelError,
)
from dscompat._support.file_reading import read_text
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value
from dscompat.config.common import RewardSettings, Settings
from dscompat.config.fields import was_given
from dscompat.config.methods import SFTConfig
from dscompat.data.datasets.preprocessing import AllRowsDroppedError, DatasetStats, PreprocessingSpec, SourceRow
from dscompat.data.datasets.token_cache import TokenizedDataset, encode_source_row
from dscompat.data.io.readers import is_encoding_configurable
from dscompat.data.io.sources import DatasetSource
from dscompat.data.sample import Sample
from dscompat.data.tokenization import named_templates
from dscompat.data.tokenization.encoder import ChatOptions, Encoder, RowNote
from dscompat.data.tokenization.image_encoder import ImageEncoder
from dscompat.data.tokenization.stop_tokens import StopSequences
from dscompat.data.tokenization.template import PLAIN_TEMPLATE
from dscompat.models.loading.processor import Processor
from dscompat.models.loading.source import ModelSource
from dscompat.trainers.method_spec import MethodSpec
from dscompat.trainers.schedule import tracks_best_model
from dscompat.trainers.setup.data_report import DataReport, format_summary
from dscompat.trainers.setup.dataset_sources import DatasetSources

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

_CHAT_SETTINGS = ("template", "system", "enable_thinking", "chat_template_kwargs")
_IMAGE_SETTINGS = ("media_dir", "image_max_pixels", "image_min_pixels")


def load_tokenizer(
    source: ModelSource, processing_class: PreTrainedTokenizerBase | ProcessorMixin | None, args: Settings
) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer in `processing_class`, or else the model's, with the settings applied."""
    tokenizer = (
        source.load_tokenizer()
        if processing_class is None
        else copy.deepcopy(getattr(processing_class, "tokenizer", processing_class))
    )
    is_bare_tokenizer = processing_class is not None and not hasattr(processing_class, "tokenizer")
    if (template := Processor(source, processing_class).chat_template) and not (
        is_bare_tokenizer and tokenizer.chat_template
    ):
        tokenizer.chat_template = template
    if args.chat_template_path:
        try:
            tokenizer.chat_template = read_text(args.chat_template_path)
        except (OSError, ValueError) as error:
            raise ConfigError(f"'chat_template_path' {args.chat_template_path} cannot be read: {error}") from None
    if args.new_special_tokens:
        tokenizer.add_tokens(args.new_special_tokens, special_tokens=True)
    if args.eos_token is not None:
        if args.eos_token not in tokenizer.get_vocab():
            raise ConfigError(f"'eos_token' is {quote_value(args.eos_token)}, which is not a token of {source.name}.")
        tokenizer.eos_token = args.eos_token
        if tokenizer.encode(f"a{args.eos_token}", add_special_tokens=False)[-1] != tokenizer.eos_token_id:
            tokenizer.add_tokens([args.eos_token], special_tokens=True)  # it keeps its id
    if tokenizer.eos_token is None:
        raise ModelError(
            f"The tokenizer of {source.name} has no end-of-sequence token, so an answer cannot end. Give 'eos_token'."
        )
    if args.template and not args.chat_template_path:
        named_templates.apply_named_template(
            args.template, tokenizer, model_type=source.config.model_type, model_name=source.name
        )
    return tokenizer


class Datasets:
    """The tokenized training set, and the evaluation set if there is one.

    For a stream, `train` holds only `first_rows`.
    """

    def __init__(
        self,
        sources: DatasetSources,
        tokenizer: PreTrainedTokenizerBase,
        spec: MethodSpec,
        args: Settings,
        images: ImageEncoder | None = None,
        first_rows: list[SourceRow] | None = None,
    ) -> None:
        _check_arguments(sources, args)
        self._args = args
        self._encoder = Encoder(tokenizer, build_chat_options(args, spec.max_length), images)
        process_count = args.dataset_num_proc or 1
        is_legacy = args._has_legacy_defaults
        self._train_preprocessing = PreprocessingSpec(
            spec.encode,
            self._encoder,
            spec.max_length,
            args.truncation_mode,
            process_count,
            allows_prompt_truncation=has_explicit_length_limit(args),
            drops_equal_pairs=not is_legacy,
        )
        self._eval_preprocessing = replace(self._train_preprocessing, encode=spec.encode_eval or spec.encode)

        self.is_streamed = first_rows is not None
        self.report = DataReport(sources.train, spec.max_length)
        self.eval_sets: dict[str, TokenizedDataset] = {}
        if first_rows is not None:
            held_out = int(args.val_size)
            self.train = TokenizedDataset.build_in_memory(first_rows[held_out:], self._train_preprocessing)
            self.report.log_initial(self.train.stats, is_streamed=True)
            if held_out:
                self.eval_sets[""] = TokenizedDataset.build_in_memory(first_rows[:held_out], self._eval_preprocessing)
            # A separate tokenizer, because the stream is encoded in a thread.
            encoder = Encoder(copy.deepcopy(tokenizer), self._encoder.options, images)
            self._stream_preprocessing = replace(self._train_preprocessing, encoder=encoder)
        else:
            self.train = self._tokenize(sources.train, self._train_preprocessing)
            if args.val_size:
                self.train, held_out_set = self.train.split(
                    args.val_size, args._data_seed, groups_equal_rows=not is_legacy
                )
                self.eval_sets[""] = (
                    self._tokenize_held_out(sources.train, held_out_set) if spec.encode_eval else held_out_set
                )
        self.eval_sets |= self.tokenize_eval_sets(sources.evaluation)

        if self.train.stats.has_conversations and not tokenizer.chat_template:
            logger.warning(
                "the tokenizer has no chat template, so turns are 'User: ...' and 'Assistant: ...'. "
                "See chat_template_path."
            )
            tokenizer.chat_template = PLAIN_TEMPLATE  # so that it is saved with the model
        self.has_images = self._has_note(RowNote.IMAGES)
        self._check_images()
        self._check_agent_template()
        self._report_overlap(sources.evaluation)
        self._report_unused_encoding(sources)
        self._report_unused_settings()
        self.stops = self._find_stops(spec)

    @property
    def eval(self) -> TokenizedDataset | None:
        """The first evaluation set."""
        return next(iter(self.eval_sets.values()), None)

    @property
    def chat_template(self) -> str:
        return self._encoder.template.source

    @property
    def all(self) -> list[TokenizedDataset]:
        return [self.train, *self.eval_sets.values()]

    @property
    def max_sample_length(self) -> int:
        stream_limit = (self._train_preprocessing.max_length or 0) if self.is_streamed else 0
        return max(stream_limit, *(dataset.max_sample_length for dataset in self.all))

    def encode_streamed(self, row: SourceRow) -> tuple[list[Sample], DatasetStats]:
        samples, stats = encode_source_row(row, self._stream_preprocessing)
        if self.has_images:
            _check_no_image_token(stats)
        elif stats.count_rows_with_note(RowNote.IMAGES):
            raise DataError(f"{row.location} has an image, but the stream's first rows have none. Put one among them.")
        return samples, stats

    def tokenize_eval_sets(self, evaluation: dict[str, list[DatasetSource]]) -> dict[str, TokenizedDataset]:
        return {name: self._tokenize(sources, self._eval_preprocessing) for name, sources in evaluation.items()}

    @staticmethod
    def _tokenize(sources: list[DatasetSource], preprocessing: PreprocessingSpec) -> TokenizedDataset:
        dataset = TokenizedDataset.build(sources, preprocessing)
        DataReport(sources, preprocessing.max_length).log_initial(dataset.stats)
        return dataset

    def _report_overlap(self, names: Iterable[str]) -> None:
        for name in names:
            hashes = self.eval_sets[name].hash_rows()
            if count := int(np.isin(hashes, self.train.hash_rows()).sum()):
                subject = f"eval_dataset {quote_value(name)}" if name else "eval_dataset"
                logger.warning(f"{count:,} of the {len(hashes):,} rows of {subject} are also trained on.")

    def _report_unused_encoding(self, sources: DatasetSources) -> None:
        paths = [path for source in sources.train + sources.all_evaluation for path in source.paths]
        if self._args.dataset_encoding and not any(map(is_encoding_configurable, paths)):
            logger.warning("'dataset_encoding' has no effect, because the run reads no CSV, TSV or plain text file.")

    def _tokenize_held_out(self, sources: list[DatasetSource], held_out: TokenizedDataset) -> TokenizedDataset:
        """Tokenize the held-out rows again, with the parts that training omits."""
        preprocessing = replace(self._eval_preprocessing, selected_row_ids=held_out.get_row_ids())
        try:
            dataset = TokenizedDataset.build(sources, preprocessing)
        except AllRowsDroppedError:
            logger.warning(
                "every held-out row is above max_length with its answer, so evaluation uses their prompts alone."
            )
            return held_out
        logger.info(f"the held-out rows with their answers: {format_summary(dataset.stats, preprocessing.max_length)}.")
        return dataset

    def _has_note(self, note: RowNote) -> bool:
        return any(dataset.stats.count_rows_with_note(note) for dataset in self.all)

    def _check_images(self) -> None:
        if not self.has_images:
            for notice in self._args._describe_unused(*_IMAGE_SETTINGS, because="no row has an image"):
                logger.warning(notice)
            return
        for dataset in self.all:
            _check_no_image_token(dataset.stats)

    def _check_agent_template(self) -> None:
        """Check that the chat template has the tool-call format of ms-swift's `hermes`, which is Qwen's."""
        template = self._encoder.template
        may_have_tools = template.supports_tools or any(
            map(self._has_note, (RowNote.TOOLS_OMITTED, RowNote.CALLS_AS_JSON))
        )
        if self._args._other_keys.get("agent_template") and may_have_tools and "<tool_call>" not in template.source:
            raise ConfigError(
                "'agent_template' is hermes, but the chat template calls tools in another way. "
                "Leave it out, or give a template that has that form as chat_template_path."
            )

    def _report_unused_settings(self) -> None:
        if (
            isinstance(self._args, SFTConfig)
            and self._args.tool_call_weight != 1
            and not self._has_note(RowNote.WEIGHTED_CALLS)
        ):
            logger.warning(
                "'tool_call_weight' has no effect on the rows that were read, because no answer has a <tool_call>."
            )
        if not self._has_note(RowNote.CONVERSATION):
            for name in _CHAT_SETTINGS:
                if was_given(self._args, name) and getattr(self._args, name) is not None:
                    logger.warning(f"'{name}' has no effect, because no row is a conversation.")
            return
        for name in self._encoder.options.variables:
            if not self._encoder.template.uses_variable(name):
                logger.warning(f"{quote_value(name)} has no effect, because the chat template has no such variable.")

    def _find_stops(self, spec: MethodSpec) -> StopSequences:
        tokenizer = self._encoder.tokenizer
        if spec.head == "classifier":
            if self._args.stop_words:
                logger.warning("'stop_words' has no effect, because a reward model does not generate.")
            return StopSequences()
        words = [tokenizer.eos_token, *(self._args.stop_words or ())]
        may_chat_later = self.is_streamed and tokenizer.chat_template
        if self._has_note(RowNote.CONVERSATION) or self._has_note(RowNote.TOKENIZED) or may_chat_later:
            words += self._encoder.turn_endings.stop_words
        stops = StopSequences.from_words(words, tokenizer)
        for text in stops.texts:
            logger.warning(
                f"the stop word {quote_value(text)} is not a special token of the tokenizer, so it is not saved in "
                "generation_config. Pass it to generate() as stop_strings."
            )
        return stops


def build_chat_options(args: Settings, max_length: int | None = None) -> ChatOptions:
    variables = dict(args.chat_template_kwargs or {})
    if args.enable_thinking is not None:
        variables["enable_thinking"] = args.enable_thinking
    length_limit = max_length if has_explicit_length_limit(args) else None
    return ChatOptions(args.system, variables, length_limit, args.ignore_empty_think, args._has_legacy_defaults)


def has_explicit_length_limit(args: Settings) -> bool:
    """Return whether the user has asked for rows to be cut. A default limit never cuts a prompt."""
    names = ["max_length", "truncation_mode", *(["max_prompt_length"] if isinstance(args, RewardSettings) else [])]
    return any(was_given(args, name) and getattr(args, name) is not None for name in names)


def _check_no_image_token(stats: DatasetStats) -> None:
    if row := stats.first_note_locations.get(RowNote.IMAGE_TOKEN_IN_TEXT.value):
        raise DataError(f"{row}: the row has no image, but its text has the model's token for one.")


def _check_arguments(sources: DatasetSources, args: Settings) -> None:
    if not sources.train:
        raise ConfigError("There is nothing to train on: give train_dataset.")
    if sources.evaluation and args.val_size:
        raise ConfigError("'val_size' and an evaluation dataset are both given. Keep one.")
    if tracks_best_model(args) and args._eval_strategy == "no":
        raise ConfigError("Choosing the best model needs evaluation, but 'eval_strategy' is no.")
    if sources.evaluation or args.val_size:
        return
    if args.eval_on_start or args.eval_strategy in ("steps", "epoch"):
        raise ConfigError("'eval_strategy' or 'eval_on_start' asks for evaluation. Give eval_dataset or val_size.")
    if tracks_best_model(args):
        raise ConfigError("Choosing the best model needs evaluation. Give eval_dataset or val_size.")
    if args.eval_steps and args._eval_strategy is None:
        logger.warning("'eval_steps' has no effect without eval_dataset or val_size.")
