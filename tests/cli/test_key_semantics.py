"""Test keys whose semantics in another tool differ from dscompat's. tests/downstream compares numerical results."""

import json
from collections import Counter

import pytest

from dscompat import ConfigError
from dscompat.data.datasets.preprocessing import iter_source_rows
from dscompat.recipes import stored_settings
from tests import forked, tiny
from tests.cli.resolution import FACTORY, NATIVE, SWIFT, TRL, resolve_command, resolve_settings

GRPO = f"{SWIFT} grpo --reward r"


def write_checkpoint(directory, settings):
    """Write a manifest with the stored `settings`, and return the flag that resumes from it."""
    (directory / "manifest.json").write_text(json.dumps({"state": {"settings": settings}}))
    return f"--resume_from_checkpoint {directory}"


def resolve_subset(line, names):
    settings = resolve_settings(line)
    return {name: settings[name] for name in names}


@pytest.mark.parametrize(
    ("line", "current", "legacy"),
    [
        (f"{SWIFT} dpo --eval_steps 5", {"val_size": 0}, {"val_size": 0.01}),
        (f"{SWIFT} simpo", {"rpo_alpha": 1, "loss_type": ["simpo"]}, {"rpo_alpha": None, "loss_type": ["simpo"]}),
        (f"{SWIFT} cpo --loss_type simpo", {"simpo_gamma": 1}, {"simpo_gamma": 0.5}),
        (f"{SWIFT} orpo", {"loss_type": ["odds_ratio", "sft"]}, {"loss_type": ["orpo"]}),
        (f"{SWIFT} gkd --teacher_model t --temperature 2", {"loss_temperature": 2}, {"loss_temperature": 1}),
        (GRPO, {"use_bias_correction_kl": False, "max_token_kl": 10}, {"use_bias_correction_kl": True}),
        (f"{GRPO} --advantage_estimator rloo", {"kl_in_reward": True}, {"kl_in_reward": None}),
        (f"{SWIFT} dpo --dataset_shuffle false", {"shuffle_dataset": True}, {"shuffle_dataset": False}),
        (f"{TRL} sft --shuffle_dataset false", {"shuffle_dataset": True}, {"shuffle_dataset": False}),
        (f"{TRL} kto", {"shuffle_dataset": False}, {"shuffle_dataset": True}),
        (f"{TRL} sft", {"train_on": "whole_messages"}, {"train_on": "answers"}),
        (f"{TRL} dpo --label_smoothing 0.1", {"label_smoothing": 0}, {"label_smoothing": 0.1}),
        (f"{FACTORY} dpo", {"model_init_kwargs": {"dtype": "auto"}}, {"model_init_kwargs": None}),
        (f"{FACTORY} dpo --template qwen", {"template": "qwen"}, {"template": None}),
        ("dpo --model_name_or_path m --dataset d", {"bf16": None, "dialect": "dscompat"}, {"bf16": True}),
    ],
)
def test_only_a_resumed_legacy_run_has_legacy_semantics(line, current, legacy, tmp_path):
    assert resolve_subset(line, current) == current
    resume = write_checkpoint(tmp_path, {"earlier_meanings": False, "legacy_defaults": False})
    assert resolve_subset(f"{line} {resume}", current) == current
    for stored in ({}, legacy, legacy | {"earlier_meanings": True}):
        assert resolve_subset(f"{line} {write_checkpoint(tmp_path, stored)}", legacy) == legacy


def test_stored_settings_replace_defaults_but_not_explicit_values(tmp_path):
    resume = write_checkpoint(tmp_path, {"rpo_alpha": 0.25, "val_size": 0.5})
    line = f"{SWIFT} simpo --val_size 3 --loss_type hinge {resume}"
    expected = {"rpo_alpha": 0.25, "val_size": 3, "loss_type": ["hinge"]}
    assert resolve_subset(line, expected) == expected


@pytest.mark.parametrize("key", ["earlier_meanings true", "importance_sampling_level token"])
def test_removed_key_is_accepted_only_when_resuming(key, tmp_path):
    line = f"{TRL} dpo --{key}"
    with pytest.raises(ConfigError, match=f"{key.split()[0]}.* is (not )?a setting"):
        resolve_command(line)
    _, args = resolve_command(f"{line} {write_checkpoint(tmp_path, {'earlier_meanings': True})}")
    assert args._other_keys["earlier_meanings"] is True


@pytest.mark.parametrize(
    ("line", "expected", "warning"),
    [
        (f"{GRPO} --scale_rewards gdpo", {"multi_objective_aggregation": "normalize_then_sum"}, None),
        (f"{TRL} dpo --bf16 true --dtype float32", {"bf16": True}, "mixed precision"),
        (f"{FACTORY} sft --pref_beta 0.3", {"method": "sft"}, "sft has no such settings, so these are not used: pref_"),
        (f"{SWIFT} dpo --adapters a", {"adapter": "a"}, "ms-swift uses the base model"),
        (f"{FACTORY} sft --packing", {"packing": True}, "never attend to each other"),
        (f"{SWIFT} dpo --model_name Bot", {}, "no dataset is swift/self-cognition"),
        (f"{SWIFT} dpo --galore_rank 4", {}, "they configure a disabled feature: galore_rank"),
        (f"{TRL} ppo --reward r --total_episodes 100 --num_processes 2", {"max_steps": 7}, "a value head"),
        (f"{TRL} dpo --accelerate_config zero3", {"bf16": True, "nproc": None}, None),
        (f"{TRL} rloo --reward r", {"beta": 0.05, "num_generations": 2, "loss_type": "rloo"}, None),
        (f"{TRL} cpo --loss_type sigmoid --cpo_alpha 0.5", {"loss_type": ["cpo"], "rpo_alpha": 0.5}, None),
        (f"{TRL} sft --assistant_only_loss", {"train_on": "answers"}, None),
        (f"{SWIFT} dpo --loss_type sigmoid bco_pair", {"bco_reward_shift": True}, None),
        (f"{SWIFT} dpo --init_weights pissa_niter_4", {"peft_kwargs": {"init_lora_weights": "pissa_niter_4"}}, None),
        (f"{FACTORY} sft --pissa_init", {"peft_kwargs": {"init_lora_weights": "pissa_niter_16"}}, None),
        (
            f"{FACTORY} sft --use_asft_loss --neftune_noise_alpha 5",
            {"loss_type": "asft", "neftune_noise_alpha": 5},
            None,
        ),
        (
            f"{FACTORY} sft --add_special_tokens '<a>, <b>' --resize_vocab",
            {"new_special_tokens": ["<a>", "<b>"], "lora_modules_to_save": ["embed_tokens", "lm_head"]},
            None,
        ),
        (
            f"{SWIFT} dpo --rope_scaling yarn --max_model_len 99",
            {"rope_scaling": {"rope_type": "yarn", "max_position_embeddings": 99}, "max_length": 99},
            None,
        ),
        (f"{SWIFT} cpo", {"loss_type": ["cpo"], "rpo_alpha": 1}, None),
        (f"{GRPO} --dataset_shuffle false --async_generate", {"shuffle_dataset": False, "max_staleness": 1}, None),
        (f"{SWIFT} dpo --train_dataloader_shuffle false", {"shuffle_dataset": False}, None),
        ("rlhf --model m --dataset d", {"method": "dpo", "dialect": "swift", "lora_rank": 8}, None),
        (
            "sft --model m --dataset d --tuner_type lora --target_modules q_proj",
            {"dialect": "swift", "lora_rank": 8},
            None,
        ),
        ("sft --model m --dataset d --dialect swift --loss_scale all", {"train_on": "all"}, None),
        (f"{FACTORY} sft --finetuning_type freeze", {"freeze_trainable_layers": 2, "lora_rank": 0}, None),
        (
            f"{FACTORY} sft --use_swanlab --swanlab_project p --swanlab_mode offline",
            {"report_to": ["swanlab"], "env": {"SWANLAB_PROJECT": "p", "SWANLAB_MODE": "offline"}},
            None,
        ),
    ],
)
def test_key_translates_to_native_settings(line, expected, warning, caplog):
    assert resolve_subset(line, expected) == expected
    assert len(caplog.messages) == bool(warning)
    assert (warning or "") in caplog.text


def test_only_swift_keeps_the_last_of_repeated_dataset_flags(tmp_path):
    line = f"{SWIFT} dpo --dataset b c"
    assert [source.name for source in resolve_command(line)[0].dataset] == ["b", "c"]
    assert resolve_command(f"{NATIVE} --dataset b")[0].dataset == ["d.jsonl", "b"]
    legacy_job, _ = resolve_command(f"{line} {write_checkpoint(tmp_path, {})}")
    assert [source.name for source in legacy_job.dataset] == ["d.jsonl", "b", "c"]


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_swift_infers_the_method_from_the_first_row(method, tmp_path, caplog):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(method))
    assert resolve_settings(f"--model m --dataset {rows}#3 --train_type lora")["method"] == method
    assert f"so it is {method}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_swift_reads_token_files_and_cached_datasets(encoding, models, tmp_path):
    (tmp_path / "tokens.txt").write_bytes("<a> <b>\r\n<é>\r\n".encode(encoding))
    line = f"rlhf --model {models()} --dataset a --dataset b --cached_dataset c --cached_val_dataset d --streaming true"
    job, args = resolve_command(f"{line} --new_special_tokens {tmp_path}/tokens.txt '<x, y>'")
    assert args.new_special_tokens == ["<a>", "<b>", "<é>", "<x, y>"]
    assert [source.name for source in (*job.dataset, *job.eval_dataset)] == ["b", "c", "d"]


@pytest.mark.parametrize("tool", [SWIFT, FACTORY, TRL])
def test_neftune_is_rejected_outside_sft(tool):
    with pytest.raises(ConfigError, match="only sft adds noise"):
        resolve_command(f"{tool} dpo --neftune_noise_alpha 5")


def count_sampled_rows(source):
    return Counter(row.value["n"] for row in iter_source_rows([source]))


@pytest.mark.parametrize("tool", ["swift", "factory"])
def test_row_count_samples_randomly_and_repeats_rows(tool, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"n": index} for index in range(20)])

    def build_source(count, extra_flags=""):
        (tmp_path / "dataset_info.json").write_text(json.dumps({"d": {"file_name": rows, "num_samples": count}}))
        (tmp_path / "flags").write_text(f"# it's a comment\n--dataset {rows}#{count} --rlhf_type dpo # and one more\n")
        line = f"{tmp_path / 'flags'}" if tool == "swift" else f"--stage sft --dataset d --dataset_dir {tmp_path}"
        return resolve_command(f"{line} --model m {extra_flags}")[0].dataset[0]

    counts = count_sampled_rows(build_source(5))
    assert counts == count_sampled_rows(build_source(5))
    assert counts != count_sampled_rows(build_source(5, "--seed 1 --data_seed 1"))
    assert sorted(counts.values()) == [1] * 5
    assert max(counts) > 5
    assert sorted(count_sampled_rows(build_source(47)).values()) == [2] * 13 + [3] * 7
    # Repeats keep their row_id, so that val_size puts them in the same split.
    assert len({row.row_id for row in iter_source_rows([build_source(47)])}) == 20
    assert count_sampled_rows(build_source(5, write_checkpoint(tmp_path, {}))) == Counter(range(5))


def test_self_cognition_placeholders_are_filled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self-cognition").mkdir()
    rows = [{"query": "Who?", "response": "{{NAME}} by {{AUTHOR}}", "tag": tag} for tag in ("zh", "en")]
    tiny.write_rows(tmp_path / "self-cognition/train.jsonl", rows)
    line = "sft --dialect swift --model m --dataset self-cognition --model_name 小黄 Huang --model_author Us"
    job, _ = resolve_command(line)
    assert [row.value["response"] for row in iter_source_rows(job.dataset)] == ["小黄 by Us", "Huang by Us"]
    legacy_job, _ = resolve_command(f"{line} {write_checkpoint(tmp_path, {})}")
    assert {row.value["response"] for row in iter_source_rows(legacy_job.dataset)} == {"{{NAME}} by {{AUTHOR}}"}


def test_dataset_mixture_matches_trl(tmp_path):
    trl = pytest.importorskip("trl")
    entries = []
    for name, count, fraction in (("a", 10, 0.25), ("b", 9, 0.75)):
        rows = tiny.write_rows(tmp_path / f"{name}.jsonl", [{"n": f"{name}{index}", "x": 1} for index in range(count)])
        entries.append({"path": "json", "data_files": rows, "columns": ["n"], "fraction": fraction})
    (tmp_path / "run.yaml").write_text(json.dumps({"model_name_or_path": "m", "datasets": entries}))
    job, _ = resolve_command(f"sft {tmp_path / 'run.yaml'}")
    expected = trl.get_dataset(trl.DatasetMixtureConfig(datasets=entries))["train"].to_list()
    assert [dict(row.value) for row in iter_source_rows(job.dataset)] == expected


def test_accelerate_config_is_translated(tmp_path, monkeypatch):
    content = {"distributed_type": "DEEPSPEED", "num_processes": 4, "mixed_precision": "fp16"}
    content |= {
        "deepspeed_config": {"zero_stage": 3, "offload_param_device": "cpu", "offload_optimizer_device": "none"}
    }
    content |= {"parallelism_config": {"parallelism_config_sp_size": 2}}
    (tmp_path / "a.yaml").write_text(json.dumps(content))
    settings = resolve_settings(f"{TRL} dpo --accelerate_config {tmp_path / 'a.yaml'}")
    assert (settings["nproc"], settings["fp16"], settings["sequence_parallel_size"]) == (4, True, 2)
    zero = settings["deepspeed"]["zero_optimization"]
    assert (zero["stage"], zero["offload_param"], "offload_optimizer" in zero) == (3, {"device": "cpu"}, False)
    with pytest.raises(ConfigError, match="FSDP"):
        resolve_settings(f"{TRL} dpo --accelerate_config fsdp2")
    monkeypatch.setenv("PARALLELISM_CONFIG_SP_SIZE", "2")
    assert resolve_settings(NATIVE)["sequence_parallel_size"] == 2


def force_legacy_semantics():
    """Make a new run resolve its recipe as if it resumed a checkpoint without stored settings."""
    stored_settings.read_resumed_settings = lambda raw_values, default_output_dir: {}


@pytest.mark.ranks
def test_legacy_run_keeps_its_semantics_across_resumes(models, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("dpo"))
    settings = {"rlhf_type": "simpo", "model": models(), "dataset": f"{rows}#4", "gradient_accumulation_steps": 2}
    settings |= {"lr_scheduler_type": "constant", "logging_steps": 1, "env": {"DSCOMPAT_UNUSED": 1}}
    forked.train(**settings, max_steps=3, prepare=force_legacy_semantics, output_dir=tmp_path / "uninterrupted")
    forked.train(**settings, max_steps=1, prepare=force_legacy_semantics, output_dir=tmp_path / "resumed")
    for steps in (2, 3):
        output = forked.train(**settings, max_steps=steps, output_dir=tmp_path / "resumed", resume_from_checkpoint=True)
        assert "the affected settings are restored from its checkpoint" in output
    expected, actual = (
        [entry["loss"] for entry in forked.read_metrics(tmp_path / name)] for name in ("uninterrupted", "resumed")
    )
    assert actual == expected and len(set(expected)) == 3


def test_checkpoint_without_settings_has_legacy_semantics(request):
    sample = request.config.rootpath / "tests/samples/dpo-run-v1"
    (checkpoint,) = sample.glob("**/manifest.json")
    assert resolve_settings(f"{SWIFT} simpo --resume_from_checkpoint {checkpoint.parent}")["rpo_alpha"] is None
