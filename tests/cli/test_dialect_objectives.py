"""Test the objectives' command-line keys: their resolved values, warnings and errors."""

import pytest

from dscompat import ConfigError
from dscompat.config import deepspeed
from tests.cli.resolution import SWIFT, TRL, resolve_command, resolve_settings

TRL_GRPO = f"{TRL} grpo --reward r"
SWIFT_GRPO = f"{SWIFT} grpo --reward r"
STALE_GRPO = f"{TRL_GRPO} --max_staleness 1"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"{TRL_GRPO} --importance_sampling_level sequence --mask_truncated_completions --steps_per_generation 4",
            {"importance_sampling_level": "sequence", "mask_truncated_completions": True, "steps_per_generation": 4},
        ),
        (f"{STALE_GRPO} --vllm_importance_sampling_clip_max None", {"vllm_importance_sampling_clip_max": None}),
        (f"{SWIFT_GRPO} --tau_pos 2 --tau_neg 3", {"sapo_temperature_pos": 2, "sapo_temperature_neg": 3}),
        (f"{SWIFT_GRPO} --reward_funcs r.py:f soft_overlong", {"reward": ["r", "r.py:f", "soft_overlong"]}),
        (f"{SWIFT_GRPO} --advantage_estimator reinforce_plus_plus", {"baseline": "reinforce_plus_plus"}),
        (f"{SWIFT_GRPO} --loss_type cispo --epsilon 0.3", {"epsilon_high": 0.3}),
        (f"{SWIFT_GRPO} --loss_type cispo --epsilon_high 5", {"epsilon_high": 5}),
        (f"{SWIFT_GRPO} --log_entropy true", {"vllm_importance_sampling_correction": False}),
        (f"{SWIFT_GRPO} --vllm_importance_sampling_mode token_mask", {"vllm_importance_sampling_correction": True}),
    ],
)
def test_objective_key_resolves_to_expected_settings(line, expected):
    settings = resolve_settings(line)
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        (f"{TRL_GRPO} --epsilon 0.1", "'epsilon' has no effect"),
        (f"{TRL_GRPO} --num_iterations 2 --loss_type sapo --delta 2", "sapo does not clip"),
        (f"{TRL_GRPO} --num_iterations 2 --loss_type cispo --epsilon 0.1", "'epsilon' has no effect"),
        (f"{TRL_GRPO} --sapo_temperature_neg 2", "'loss_type' is not sapo"),
        (f"{TRL_GRPO} --importance_sampling_level sequence", "For GSPO set loss_type: grpo"),
        (f"{TRL_GRPO} --kl_in_reward", "'beta' is 0"),
        (f"{SWIFT_GRPO} --kl_in_reward --use_bias_correction_kl false", "the KL term is in the reward"),
        (f"{SWIFT_GRPO} --loss_type cispo", "0.2 caps nearly all"),
        (f"{SWIFT_GRPO} --max_resample_times 2", "'dynamic_sample' is not true"),
        (f"{SWIFT_GRPO} --overlong_filter --mask_truncated_completions", "'overlong_filter' has no effect"),
        (f"{SWIFT_GRPO} --rollout_importance_sampling_mode token_mask", "sampling is on-policy"),
        (f"{TRL} ppo --reward r --vllm_importance_sampling_mode token_mask", "sampling is on-policy"),
        (f"{STALE_GRPO} --rollout_importance_sampling_threshold 3", "'rollout_importance_sampling_mode' is not set"),
        (
            f"{STALE_GRPO} --rollout_importance_sampling_mode token_mask --vllm_importance_sampling_cap 2",
            "mode' is set",
        ),
        (f"{STALE_GRPO} --vllm_importance_sampling_correction false --vllm_importance_sampling_cap 2", "' is false"),
        (f"{STALE_GRPO} --vllm_importance_sampling_clip_max 4 --vllm_importance_sampling_cap 2", "deprecated name"),
    ],
)
def test_ineffective_objective_key_logs_one_warning(line, warning, caplog):
    deepspeed.reconcile_deepspeed_config(resolve_command(line)[1], 1)
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRL_GRPO} --steps_per_generation 2 --generation_batch_size 8", "both set the rollout size"),
        (f"{TRL} ppo --reward r --mask_truncated_completions", "not of ppo"),
        (f"{SWIFT_GRPO} --soft_cache_length 512", "which is 512"),
        (f"{SWIFT} ppo --reward_funcs soft_overlong", "not of ppo"),
        (f"{STALE_GRPO} --vllm_importance_sampling_clip_min 3", "below the upper bound"),
        (
            f"{STALE_GRPO} --vllm_importance_sampling_mode token_truncate --vllm_importance_sampling_clip_max None",
            "token_truncate needs 'vllm_importance_sampling_clip_max'",
        ),
    ],
)
def test_invalid_objective_key_is_rejected(line, message):
    with pytest.raises(ConfigError, match=message):
        resolve_command(line)
