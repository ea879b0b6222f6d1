"""Test the resolution of other tools' keys. test_dialect_defaults.py compares the defaults with the tools'."""

import json

import pytest

from dscompat import ConfigError, DataError
from dscompat.config import deepspeed
from dscompat.config.fields import was_given
from tests.cli.resolution import FACTORY, NATIVE, SWIFT, TRL, resolve_command, resolve_settings


@pytest.fixture
def llamafactory_recipe(tmp_path):
    entry = {"file_name": "x.json", "columns": {"prompt": "q", "kto_tag": "ok"}, "num_samples": 5}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"demo": entry}))
    text = f"model_name_or_path: m\nstage: kto\ndataset: demo\ndataset_dir: {tmp_path}\npref_beta: 0.3\n"
    text += "eval_strategy: no\nlearning_rate: 5e-6\noverwrite_cache: true\ntemplate: qwen\n"
    (tmp_path / "run.yaml").write_text(text, "utf-8-sig")
    return tmp_path / "run.yaml"


def test_llamafactory_recipe_resolves_with_overrides(llamafactory_recipe, caplog):
    job, args = resolve_command(f"{llamafactory_recipe} cutoff_len=77 --lora_rank 4 --beta 0.2")
    assert (job.method, job.lora_rank, args.beta, args.max_length, args.learning_rate) == ("kto", 4, 0.2, 77, 5e-6)
    assert (job.dataset[0].columns, job.dataset[0].sample_size) == ({"q": "instruction", "ok": "label"}, 5)
    assert args.eval_strategy == "no"
    assert args.template == "qwen"
    (message,) = caplog.messages
    assert "are not used: overwrite_cache" in message


def test_swift_command_resolves():
    line = f"{SWIFT} kto --dataset d.jsonl org/set:sub#50 --train_type full --nproc 2 --truncation_strategy left"
    job, args = resolve_command(line)
    sources = [(source.origin, source.subset, source.sample_size) for source in job.dataset]
    assert sources == [("d.jsonl", None, None), ("org/set", "sub", 50)]
    assert (job.lora_rank, args.gradient_accumulation_steps, args.truncation_mode) == (0, 8, "keep_end")


def test_trl_command_resolves():
    job, _ = resolve_command("reward --model_name_or_path m --dataset_name org/set --use_peft --eval_strategy=steps")
    assert (job.method, job.dataset[0].split, job.eval_dataset[0].split) == ("rm", "train", "test")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{SWIFT} dpo --model_init_kwargs '{{\"a\": 1}}'", {"model_init_kwargs": {"dtype": "auto", "a": 1}}),
        (f"{SWIFT} dpo --model_revision r", {"model_init_kwargs": {"dtype": "auto", "revision": "r"}}),
        (f'{SWIFT} dpo --model_init_kwargs \'{{"torch_dtype": "x"}}\'', {"model_init_kwargs": {"torch_dtype": "x"}}),
        (
            f"{TRL} dpo --model_init_kwargs '{{\"a\": 1}}' --dtype auto",
            {"model_init_kwargs": {"dtype": "auto", "a": 1}},
        ),
        (f"{TRL} grpo --reward_funcs r.py:f --reward_model_name_or_path rm", {"reward": ["r.py:f", "rm"]}),
        (f"{SWIFT} grpo --reward a --reward_funcs r.py:f --reward_model b", {"reward": ["a", "r.py:f", "b"]}),
        (f"{SWIFT} dpo --train_type FULL", {"lora_rank": 0}),
        (f"{FACTORY} dpo --finetuning_type Full", {"lora_rank": 0}),
        (f"{FACTORY} dpo --bf16 true --pure_bf16 false", {"bf16": True}),
        (f"{FACTORY} dpo --pure_bf16 true", {"bf16": True}),
        (f"{FACTORY} dpo --lora_target all", {"lora_target_modules": ["all-linear"]}),
        (f"{FACTORY} dpo --disable_shuffling", {"shuffle_dataset": False}),
        (f"{NATIVE} --val_size 2 --eval_strategy epoch --do_eval", {"eval_strategy": "epoch"}),
        (f"{NATIVE} --val_size 2 --eval_strategy no --do_eval", {"eval_strategy": None, "eval_steps": None}),
        (f"{NATIVE} --val_size 2 --do_eval false", {"eval_strategy": "no"}),
        (f"{NATIVE} --seed 1 --seed 1", {"seed": 1}),
        (f"{NATIVE} --max_steps 9007199254740993", {"max_steps": 9007199254740993}),
        (f"{NATIVE} --load_best_model_at_end --greater_is_better no", {"greater_is_better": False}),
    ],
)
def test_key_resolves_without_warning(line, expected, caplog):
    actual = resolve_settings(line)
    assert {name: actual[name] for name in expected} == expected
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("line", "warning", "expected"),
    [
        (f"{NATIVE} --seed 1 --seed=2", "last value applies: --seed", {"seed": 2}),
        (f"kto {NATIVE}", "last value applies: --method", {"method": "dpo"}),
        (f"{NATIVE} --lora_alpha 4 --use_dora", "'lora_alpha', 'use_dora' have no effect", {"lora_rank": None}),
        (f"{NATIVE} --lora_rank 2 --lora_dropout 0.1", "'lora_dropout' has no effect", {"disable_dropout": True}),
        (f"{NATIVE} --do_eval", "'do_eval' has no effect", {"eval_dataset": None}),
        (f"{NATIVE} --do_eval false --eval_strategy steps", "'do_eval' has no effect", {"eval_strategy": "steps"}),
        (
            f'{NATIVE} --model_revision a --model_init_kwargs \'{{"revision": "b"}}\'',
            "'model_revision' has no effect",
            {"model_init_kwargs": {"revision": "b"}},
        ),
        (f"{TRL} dpo --lora_r 4", "'lora_r' has no effect", {"lora_rank": None}),
        (f"{TRL} dpo --lora_rank 4 --use_peft false", "'lora_rank' has no effect", {"lora_rank": None}),
        (f"{TRL} dpo --dataset_test_split dev", "'dataset_test_split' has no effect", {"eval_dataset": None}),
        (f"{TRL} rm --use_peft --lora_task_type CAUSAL_LM", "'lora_task_type' has no effect", {"method": "rm"}),
        (f"{TRL} dpo --dtype bfloat16 --bf16 false", "'bf16' overrides 'dtype'", {"bf16": False}),
        (f"{NATIVE} --dataset_config sub --dialect trl", "'dataset_config' has no effect", {"dataset": "d.jsonl"}),
        (f"{FACTORY} dpo --finetuning_type full --lora_rank 4", "'lora_rank' has no effect", {"lora_rank": 0}),
        (f"{FACTORY} dpo --finetuning_type lora --lora_rank 0", "'finetuning_type' has no effect", {"lora_rank": 0}),
        (f"{FACTORY} dpo --cutoff_len 5 --max_length 6", "'max_length' overrides 'cutoff_len'", {"max_length": 6}),
        (f"{SWIFT} dpo --train_type lora --tuner_type full", "'train_type' has no effect", {"lora_rank": 0}),
        (f"{SWIFT} dpo --reward_adapters a", "'reward_adapters' has no effect", {"reward": None}),
    ],
)
def test_ineffective_key_logs_one_warning(line, warning, expected, caplog):
    actual = resolve_settings(line)
    assert {name: actual[name] for name in expected} == expected
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{NATIVE} --lerning_rate 1", "Did you mean 'learning_rate'?"),
        (f"{NATIVE} --learning_rate fast", "'learning_rate' must be a number"),
        (f"{NATIVE} --learning_rate", "'learning_rate' must be a number"),
        (f"{NATIVE} --beta -1", "'beta' must be above 0"),
        (f"{NATIVE} --lmbda 1", "'lmbda' is a setting of gkd, not of dpo"),
        (f"{NATIVE} --reward r", "'reward' is a setting of ppo, grpo"),
        (f"{NATIVE} --bf16 --fp16", "both true"),
        (f"{NATIVE} --loss_type hinge --label_smoothing 0.1", "applies only to"),
        (f"{NATIVE} --lora_rank 2 --lora_target_modules peft-default lm_head", "peft-default among other names"),
        (f'{NATIVE} --columns \'{{"a": ["b"]}}\'', "'columns' must give one name for 'a'"),
        (f'{NATIVE} --columns \'{{"a": "b", "a": "c"}}\'', "'a' is a duplicate key"),
        ("--method ppo --model m --dataset d", "'reward' is missing"),
        ("--model m", "'method' is missing"),
        (f"{SWIFT} xpo", "does not support"),
        (f"{SWIFT} dpo --external_plugins p.py", "can provide only rewards"),
        ("absent.yaml", "absent.yaml cannot be read"),
        ("FILE --use_llama_pro", "needs 'finetuning_type' freeze"),
        ("FILE --quantization_bit 3", "Choices: 4, 8"),
        ("FILE --pref_beta x", "'pref_beta' must be a number"),
    ],
)
def test_invalid_command_is_rejected(line, expected, llamafactory_recipe):
    with pytest.raises(ConfigError) as caught:
        resolve_command(line.replace("FILE", str(llamafactory_recipe)))
    assert expected in str(caught.value)


def test_unknown_dataset_name_is_rejected_with_suggestion(llamafactory_recipe):
    with pytest.raises(DataError, match=r"Did you mean 'demo'\?"):
        resolve_command(f"{llamafactory_recipe} --dataset demi")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: [1", "line 1: not valid YAML"),
        ("a: 1\nb: \x07", "line 2: not valid YAML"),
        ("a: \x07", "line 1: not valid YAML"),
        ("a: !!bool x", "not valid YAML"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is a duplicate key"),
        ("columns:\n  a: b\n  a: c", "line 3: 'a' is a duplicate key"),
        ("method: dpo\nmax_seq_length: x", "run.yaml: 'max_seq_length' must be an integer"),
        ("--seed=1 2", "'2' belongs to no flag"),
        ("- a", "must contain lines of `key: value`"),
    ],
)
def test_invalid_recipe_file_is_rejected(text, expected, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=expected):
        resolve_command(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.yaml", "run_name: é\r\nseed: 3\r\ncolumns: &c {a: b}\r\nmodel_init_kwargs: {<<: *c}\r\n"),
        ("run.json", '{\r\n\t"run_name": "é",\r\n\t"seed": 3\r\n}'),
        ("run.args", "# a comment\r\n--run_name é \\\r\n  --seed 3\r\n"),
    ],
)
def test_recipe_file_accepts_windows_encodings_and_line_endings(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    _, args = resolve_command(f"{tmp_path / name} {NATIVE}")
    assert (args.run_name, args.seed) == ("é", 3)


def test_null_disables_a_limit_and_otherwise_keeps_the_default(tmp_path):
    (tmp_path / "run.yaml").write_text("max_length: null\ntop_k: null\nseed: null\nstage: null\nunknown: null")
    _, args = resolve_command(f"{tmp_path / 'run.yaml'} {NATIVE}")
    assert (args.max_length, args.seed, was_given(args, "seed")) == (None, 42, False)


@pytest.mark.parametrize("line", [NATIVE, f"{SWIFT} dpo", f"{TRL} dpo", f"{FACTORY} dpo"])
def test_only_explicit_learning_rate_conflicts_with_deepspeed_config(line, tmp_path, caplog):
    (tmp_path / "ds.json").write_text('{"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}')
    line += f" --deepspeed {tmp_path / 'ds.json'}"
    _, args = resolve_command(line)
    assert deepspeed.reconcile_deepspeed_config(args, 1)[0].learning_rate == 1e-3
    assert caplog.messages == []
    with pytest.raises(ConfigError, match="but 'learning_rate' is"):
        deepspeed.reconcile_deepspeed_config(resolve_command(f"{line} --learning_rate {args.learning_rate}")[1], 1)


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dataset_info.json").write_text('{"a": {"file_name": "a.json"}, "b": {"file_name": "~/in/b.json"}}')
    (tmp_path / "c.json").touch()
    (tmp_path / "run.yaml").write_text("stage: ppo\ndataset_dir: '~'\ndataset: a,b,~/c.json\nreward_model: ~/r")
    job, args = resolve_command("~/run.yaml --model ~/m --adapter ~/a --ref_model ~/f --output_dir ~/o")
    actual = [
        *(source.origin for source in job.dataset),
        job.reward,
        job.model,
        job.adapter,
        job.ref_model,
        args.output_dir,
    ]
    assert actual == [str(tmp_path / name) for name in "a.json in/b.json c.json r m a f o".split()]


def test_accelerate_environment_applies_unless_flags_override_it(monkeypatch, caplog):
    variables = {"USE_DEEPSPEED": "true", "MIXED_PRECISION": "fp16", "DEEPSPEED_ZERO_STAGE": "3"}
    variables |= {"GRADIENT_CLIPPING": "0.50", "GRADIENT_ACCUMULATION_STEPS": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    _, args = resolve_command(f"{TRL} dpo --max_grad_norm 0.5")
    assert (args.fp16, args.bf16, args.deepspeed["zero_optimization"]["stage"]) == (True, False, 3)
    assert (was_given(args, "gradient_accumulation_steps"), caplog.messages) == (False, [])
    assert resolve_command(f"{SWIFT} dpo")[1].gradient_accumulation_steps == 1

    _, args = resolve_command(f"{NATIVE} --bf16 false --max_grad_norm 2")
    assert (args.fp16, args.max_grad_norm) == (None, 2)
    assert "override the accelerate config: precision, max_grad_norm" in caplog.text
