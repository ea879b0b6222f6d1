"""Measure how time and memory scale, on synthetic models and rows: python -m benchmarks.scaling [NAME ...]"""

from __future__ import annotations

import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import harness
from dscompat.data.sample import Completion, Sample
from tests import ranks, tiny
from tests.trainers import runs

_WORDS = ("The", "user", "asks", "and", "it", "is", "raining", "today", "in", "Porto")


def _tokenize_rows(directory: Path, count: int) -> str:
    from transformers import AutoTokenizer

    from dscompat.trainers import SFTConfig
    from dscompat.trainers.algorithms.sft import SFT
    from tests.data.tokenizing import build_datasets

    rng, path = random.Random(0), directory / "rows.jsonl"
    with path.open("w") as file:
        file.writelines(
            json.dumps({"prompt": tiny.make_random_text(rng, 30), "completion": tiny.make_random_text(rng, 30)}) + "\n"
            for _ in range(count)
        )
    args = SFTConfig()
    tokenizer = AutoTokenizer.from_pretrained(directory)
    baseline_mib, seconds = harness.reset_peak_memory(), []
    for _ in range(2):
        start_time = time.process_time()
        assert len(build_datasets(path, None, tokenizer, SFT.get_spec(args), args).train) == count
        seconds.append(time.process_time() - start_time)
    extra_mib = harness.get_memory_mib() - baseline_mib
    return f"{count:>9,} rows: {seconds[0]:.1f} s, {seconds[1]:.2f} s from the cache, {extra_mib:.0f} MiB"


def measure_data(directory: Path) -> None:
    tiny.save_tokenizer(directory)
    for count in (100_000, 1_000_000):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            print(executor.submit(_tokenize_rows, directory, count).result())


def _train_streaming(model: str, directory: Path, count: int, step_count: int) -> str:
    start_time = time.perf_counter()
    arguments = {"train_dataset": directory / f"{count}.jsonl", "eval_dataset": None}
    settings = {
        "max_steps": step_count,
        "micro_batch_size": 50,
        "gradient_accumulation_steps": 1,
        "logging_strategy": "no",
    }
    trainer = runs.build_trainer(
        "sft", model, directory / f"out-{start_time}", trainer_kwargs=arguments, streaming=True, **settings
    )
    step_ends = []
    harness.add_step_hooks(
        trainer, after=lambda: step_ends.append((time.perf_counter(), harness.get_memory_mib("VmRSS")))
    )
    trainer.train()
    memory = " and ".join(
        f"{step_ends[step][1]:.0f} MiB after {100 * (step + 1):,} rows" for step in (step_count // 10, step_count - 1)
    )
    return f"{count:>9,} rows: the first step ends after {step_ends[0][0] - start_time:.2f} s; {memory}"


def measure_stream(directory: Path) -> None:
    lines = [json.dumps(row) + "\n" for row in tiny.make_rows("sft", 100)]
    for count in (100, 1_000_000):
        (directory / f"{count}.jsonl").write_text("".join(lines * (count // 100)))
    model = tiny.ModelFactory(directory)()
    for count, step_count in ((100, 1), *[(100, 1), (1_000_000, 1)] * 3, (1_000_000, 500)):  # the first warms up
        print(ranks.run(2, _train_streaming, model, directory, count, step_count))
    ranks.close_all()


def _save_final_model(model: str, directory: Path) -> str:
    trainer = runs.build_trainer("sft", model, directory, max_shard_size="100MB", deepspeed="zero3")
    baseline_mib = harness.reset_peak_memory()
    trainer.save_model()
    size = sum(path.stat().st_size for path in directory.glob("*.safetensors")) / 2**20
    return f"a model of {size:,.0f} MiB: {harness.get_memory_mib() - baseline_mib:.0f} MiB more on rank 0"


def measure_final_model(directory: Path) -> None:
    for layer_count in (10, 40):
        model = tiny.ModelFactory(directory)(
            hidden_size=1024, intermediate_size=2816, head_dim=256, num_hidden_layers=layer_count
        )
        print(harness.run_on_new_ranks(_save_final_model, model, directory / f"out-{layer_count}"))


def _make_text(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def _make_conversation(rng: random.Random, turn_count: int, word_count: int) -> dict[str, Any]:
    roles = ("user", "assistant") * turn_count
    return {"messages": [{"role": role, "content": _make_text(rng, word_count // len(roles))} for role in roles]}


def _time_tokenization(
    directory: Path, rows: list[Any], template: str = "qwen2_5", method: str = "sft", **settings: Any
) -> Any:
    """Return the wall-clock seconds to tokenize `rows` with an empty cache, and the dataset."""
    from dscompat.config.methods import CONFIGS
    from dscompat.trainers.algorithms.gkd import GKD
    from dscompat.trainers.algorithms.sft import SFT
    from tests.data import chat
    from tests.data.tokenizing import build_datasets

    path = tiny.write_rows(directory / "rows.jsonl", rows)
    rows.clear()
    args: Any = CONFIGS[method](max_length=None, **settings | ({"train_on": "answers"} if method == "sft" else {}))
    spec = (SFT if method == "sft" else GKD).get_spec(args)
    tokenizer = chat.build_tokenizer(template)
    os.environ["DSCOMPAT_CACHE"] = tempfile.mkdtemp(dir=directory)
    harness.reset_peak_memory()
    start_time = time.perf_counter()
    dataset = build_datasets(path, None, tokenizer, spec, args).train
    return time.perf_counter() - start_time, dataset


def measure_turns(directory: Path) -> None:
    for template in ("qwen2_5", "qwen3"):
        _time_tokenization(directory, [_make_conversation(random.Random(0), 2, 8)], template)  # compiles the template
        for count in (1, 40, 400) if template == "qwen2_5" else (1, 40):
            seconds, dataset = _time_tokenization(
                directory, [_make_conversation(random.Random(0), count, 60_000)], template
            )
            print(
                f"{template}, {dataset.max_sample_length:,} tokens in {count} turn(s): {seconds:.2f} s, "
                f"{len(dataset)} sample(s)"
            )


def measure_processes(directory: Path) -> None:
    rng = random.Random(0)
    rows = [{"prompt": _make_text(rng, 120), "response": _make_text(rng, 6000)} for _ in range(400)]
    best = {}
    for count in (1, 2):
        best[count] = min(_time_tokenization(directory, list(rows), dataset_num_proc=count)[0] for _ in range(2))
        print(f"{len(rows)} long rows in {count} process(es): {best[count]:.2f} s, {best[1] / best[count]:.2f} times")
    print(f"The same for GKD with lmbda 1: {_time_tokenization(directory, rows, method='gkd', lmbda=1)[0]:.2f} s")


def _tokenize_largest_row(directory: Path, has_spaces: bool) -> str:
    text = _make_text(random.Random(0), 200_000)
    text = ((text if has_spaces else text.replace(" ", "")) * 30)[:15_900_000]
    rows = [{"query": "Write.", "response": text}]
    del text
    seconds, dataset = _time_tokenization(directory, rows)
    preposition = "with" if has_spaces else "without"
    return (
        f"15.9 MB {preposition} spaces, {dataset.max_sample_length:,} tokens: {seconds:.0f} s, "
        f"{harness.get_memory_mib():.0f} MiB in all"
    )


def measure_largest_row(directory: Path) -> None:
    for has_spaces in (True, False):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            print(executor.submit(_tokenize_largest_row, directory, has_spaces).result())


def _save_and_load(directory: Path, layer_count: int) -> str:
    import torch

    import dscompat

    with dscompat.zero_init("zero3"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layer_count)))
    engine = dscompat.initialize(
        model, runs.make_zero_config(3, reduce_bucket_size=10**7), optimizer=torch.optim.AdamW(model.parameters())
    )
    engine.backward(engine(torch.ones(2048, device=engine.device)).sum())
    engine.step()
    extra = []
    for action in (engine.save_checkpoint, engine.load_checkpoint):
        baseline_mib = harness.reset_peak_memory()
        action(directory / str(layer_count))
        extra.append(harness.reduce_over_ranks(max, harness.get_memory_mib() - baseline_mib))
    return f"{engine.num_parameters() / 1e6:.0f}M weights: {extra[0]:.0f} MiB more to save, {extra[1]:.0f} to load"


def measure_checkpoints(directory: Path) -> None:
    for layer_count in (4, 40):
        print(harness.run_on_new_ranks(_save_and_load, directory, layer_count))


def _train_one_sequence(model: str, directory: Path, length: int, sequence_parallel_size: int) -> str:
    row = {"prompt": "a" * (length // 2), "completion": "b" * (length // 2 - 1)}
    settings = {"sequence_parallel_size": sequence_parallel_size, "max_length": None, "gradient_accumulation_steps": 1}
    trainer = runs.build_trainer(
        "sft", model, directory, trainer_kwargs={"train_dataset": [row] * 2}, adapter={}, **settings
    )
    short = Sample([7], (Completion.create_supervised([8, 1]),))
    trainer._engine.backward(trainer._loop.algorithm.run_preflight([short]).sum() * 0)  # loads the kernels
    baseline_mib = harness.reset_peak_memory()
    trainer._train_step()
    extra_mib = harness.reduce_over_ranks(max, harness.get_memory_mib() - baseline_mib)
    return f"{length:>6,} tokens, {sequence_parallel_size} rank(s) each: {extra_mib:.0f} MiB"


def measure_lengths(directory: Path) -> None:
    model = tiny.ModelFactory(directory)(
        hidden_size=256, intermediate_size=704, head_dim=64, num_hidden_layers=4, vocab_size=8000
    )
    for length, sequence_parallel_size in ((1600, 1), (16_000, 1), (16_000, 2)):
        print(harness.run_on_new_ranks(_train_one_sequence, model, directory / "out", length, sequence_parallel_size))


def _train_many_updates(model: str, directory: Path) -> str:
    settings = {"max_steps": 1000, "num_ppo_epochs": 1, "learning_rate": 1e-4, "disable_tqdm": False}
    trainer = runs.build_trainer("ppo", model, directory, adapter={}, micro_batch_size=3, **settings)
    memory_mib = []
    harness.add_step_hooks(trainer, after=lambda: memory_mib.append(harness.get_memory_mib("VmRSS")))
    trainer.train()
    seconds = runs.collect_result(trainer).get_column("step_time")
    spans = (slice(100, 200), slice(900, 1000))
    return "\n".join(
        f"updates {span.start} to {span.stop}: {median(seconds[span]):.3f} s, {median(memory_mib[span]):.0f} MiB"
        for span in spans
    )


def measure_long_run(directory: Path) -> None:
    print(harness.run_on_new_ranks(_train_many_updates, tiny.ModelFactory(directory)(), directory / "out"))


if __name__ == "__main__":
    from benchmarks import scaling  # under a name that the ranks can import

    memory_benchmarks = ("checkpoints", "final_model", "lengths")
    for name in sys.argv[1:] or ("data", "stream", "turns", "processes", "largest_row", *memory_benchmarks, "long_run"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["DSCOMPAT_CACHE"] = temporary_directory
            # glibc otherwise keeps freed blocks, which would count as memory in use.
            os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16 if name in memory_benchmarks else 2**25)
            print(f"== {name}", flush=True)
            getattr(scaling, f"measure_{name}")(Path(temporary_directory))
