"""Selection and construction of the generator that the settings specify."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dscompat._support.log import logger
from dscompat._support.managed_directory import PRIVATE_DIRECTORY
from dscompat.config.vllm import uses_server
from dscompat.data.tokenization.stop_tokens import StopSequences
from dscompat.distributed.context import DistributedContext
from dscompat.models.loading.source import ModelSource
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.rollout.generator import Generator
from dscompat.rollout.local import LocalGenerator
from dscompat.rollout.stopping import StopCriteria
from dscompat.rollout.vllm.colocated import ColocatedGenerator
from dscompat.rollout.vllm.sampling import VllmSampling
from dscompat.rollout.vllm.server import ServerGenerator

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from dscompat.rollout.generator import RolloutConfig


class GeneratorFactory:
    """Builds a run's generators, which share the sampling settings and stop criteria."""

    def __init__(
        self,
        args: RolloutConfig,
        context: DistributedContext,
        tokenizer: PreTrainedTokenizerBase,
        stops: StopSequences,
        vocab_size: int,
    ) -> None:
        self._args = args
        self._context = context
        self._tokenizer = tokenizer
        self._stops = stops
        # Output layers are padded beyond the tokenizer, with ids that must not be sampled.
        self._token_count = min(vocab_size, len(tokenizer))

    def build_local_generator(self, runner: ModelRunner) -> Generator:
        """Build a generator that decodes with the model of `runner`."""
        return LocalGenerator(runner, self._context, self._args, self._build_stop_criteria(runner), self._token_count)

    def build_policy_generator(
        self, policy: ModelRunner, source: ModelSource, other_runners: list[ModelRunner], longest_prompt_length: int
    ) -> Generator:
        """Build the policy's generator: vLLM if it is requested and usable, otherwise the local one.

        `other_runners` are offloaded together with the policy.
        """
        args = self._args
        context = self._context
        if not args.use_vllm:
            return self.build_local_generator(policy)
        if policy.wrapper.images is not None:
            logger.warning(
                "the rows have images, which are not sent to vLLM, so the model itself generates, which is slower."
            )
            return self.build_local_generator(policy)
        if not uses_server(args) and not all(context.all_gather("vLLM's availability", find_spec("vllm") is not None)):
            logger.warning(
                "'use_vllm' is true, but vLLM is not installed, so the model itself generates, which is slower, "
                "and vLLM's settings have no effect. Run: pip install 'dscompat[vllm]'"
            )
            return self.build_local_generator(policy)

        unused_ids = range(self._token_count, policy.wrapper.config.get_text_config().vocab_size)
        sampling = VllmSampling(args, self._build_stop_criteria(policy), unused_ids)
        if uses_server(args):
            directory = Path(args.output_dir, PRIVATE_DIRECTORY, "vllm")
            return ServerGenerator(
                policy, context, args, sampling, longest_prompt_length=longest_prompt_length, directory=directory
            )
        offloadable_engines = [runner.engine for runner in (policy, *other_runners)]
        return ColocatedGenerator(
            policy,
            source,
            self._tokenizer,
            context,
            args,
            sampling,
            longest_prompt_length=longest_prompt_length,
            offloadable_engines=offloadable_engines,
        )

    def _build_stop_criteria(self, runner: ModelRunner) -> StopCriteria:
        return StopCriteria(self._stops, runner.wrapper.core, self._tokenizer)
