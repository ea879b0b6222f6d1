"""Compare SFT's loss types, tool_call_weight and NEFTune with their formulas in plain PyTorch."""

import copy

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from tests import ranks, tiny
from tests.trainers import plain, runs
from tests.trainers.attempts import complete_training
from tests.trainers.test_tuning import ROWS, assert_same_losses, load_with_adapter, train_with_dscompat

pytestmark = pytest.mark.ranks


def train_with_token_losses(model, episodes, compute_token_losses):
    training = plain.TrainingLoop({"model": model}, 0.1)
    for _ in range(3):
        training.update(torch.cat([compute_token_losses(episode) for episode in episodes]).mean())
        training.end_step()
    return training.get_result()


def assert_same_metrics(expected, actual):
    assert len({round(loss, 5) for loss in expected.get_column("loss")}) == 3
    runs.assert_same_result(expected, actual, weights=False)


def test_eaft_loss_matches_formula(models, tmp_path):
    model = plain.load_model(models())

    def compute_token_losses(episode):
        entropy = Categorical(logits=plain.compute_logits(model, episode).detach().topk(20).values).entropy()
        return -plain.compute_logps(model, episode) * (entropy / 3) ** 5

    actual = train_with_dscompat(models(), tmp_path, loss_type="eaft", eaft_alpha=5, learning_rate=0.1)
    assert_same_metrics(
        train_with_token_losses(model, plain.encode_episodes(models(), ROWS), compute_token_losses), actual
    )


@pytest.mark.parametrize(
    ("targets", "layout"),
    [
        (None, {}),
        (["q_proj", "down_proj"], {"gradient_checkpointing": True}),
        (["lm_head"], {"sequence_parallel_size": 2}),
    ],
    ids=["all weights", "an adapter", "an adapter on the output layer"],
)
def test_asft_loss_matches_formula(targets, layout, models, tmp_path):
    config = targets and runs.make_lora_config(target_modules=targets, lora_alpha=32)
    model = load_with_adapter(models(), copy.deepcopy(config)) if config else plain.load_model(models())
    reference = plain.load_model(models())

    def compute_token_losses(episode):
        logps = plain.compute_logps(model, episode)
        distributions = (Categorical(logits=plain.compute_logits(module, episode)) for module in (reference, model))
        return 2 * kl_divergence(*distributions) - logps * logps.detach().exp()

    reference.requires_grad_(False)
    settings = {"loss_type": "asft", "asft_alpha": 2, "learning_rate": 0.1, **layout}
    actual = train_with_dscompat(models(), tmp_path, {"peft_config": config}, **settings)
    assert_same_metrics(
        train_with_token_losses(model, plain.encode_episodes(models(), ROWS), compute_token_losses), actual
    )
    assert actual.get_column("loss/kl")[0] == pytest.approx(0, abs=1e-5) and actual.get_column("loss/kl")[1] > 1e-4


def compute_reference_distance(logps, ref_logps):
    return (logps - ref_logps - 1).square()


def test_custom_loss_receives_reference_logps(models, tmp_path):
    first, _, last = train_with_dscompat(models(), tmp_path, loss_func=compute_reference_distance).get_column("loss")
    assert first == pytest.approx(1, abs=1e-5) and last < 0.999


def test_tool_call_weight_scales_loss_of_tool_call_tokens(models, tmp_path):
    model_directory = models(vocab_size=tiny.VOCABULARY_SIZE + 4)
    tiny.save_tokenizer(model_directory, tiny.LETTERS + "<>/_")
    call = "<tool_call>ab</tool_call>"
    rows = [
        row | {"completion": tiny.make_messages("assistant", f"x{call}y" * index)} for index, row in enumerate(ROWS)
    ]
    model = plain.load_model(model_directory)

    def compute_token_losses(episode):
        weights = [1, *[3] * len(call), 1] * (len(episode.ids) // (len(call) + 2)) + [1]
        return -plain.compute_logps(model, episode) * torch.tensor(weights)

    actual = train_with_dscompat(
        model_directory, tmp_path, {"train_dataset": rows}, tool_call_weight=3, learning_rate=0.1
    )
    assert_same_losses(
        train_with_token_losses(model, plain.encode_episodes(model_directory, rows), compute_token_losses), actual
    )
    assert (
        "no answer has a <tool_call>"
        in complete_training("sft", model_directory, tmp_path / "none", tool_call_weight=3).log_text
    )


def record_embedding_noise(model_directory, output_dir, **settings):
    """Return the token ids and embedding noise of each forward pass, keyed by whether gradients are enabled."""
    rows = [{"text": letter * length} for letter, length in zip("abcdef", (24, 99) * 3, strict=True)]
    trainer = runs.build_trainer(
        "sft",
        model_directory,
        output_dir,
        trainer_kwargs={"train_dataset": rows},
        max_steps=1,
        micro_batch_size=3,
        **settings,
    )
    model = trainer.model.model
    clean_embeddings, noise_by_grad_mode = [], {True: [], False: []}
    model.embed_tokens.register_forward_hook(
        lambda module, inputs, output: clean_embeddings.append((inputs[0], output))
    )

    def record_noise(module, inputs):
        ids, embeddings = clean_embeddings.pop()
        noise_by_grad_mode[torch.is_grad_enabled()].append((ids, (inputs[0] - embeddings).detach()))

    model.layers[0].register_forward_pre_hook(record_noise)
    trainer.train()
    return noise_by_grad_mode


@pytest.mark.parametrize("padding_free", [True, False])
def test_neftune_noise_scales_with_row_length_and_is_off_in_evaluation(padding_free, models, tmp_path):
    noise_by_grad_mode = ranks.run(
        2, record_embedding_noise, models(), tmp_path, neftune_noise_alpha=5, padding_free=padding_free
    )
    assert noise_by_grad_mode[False] and not any(noise.any() for _, noise in noise_by_grad_mode[False])
    ids, noise = noise_by_grad_mode[True][-1]
    letters = [token for token in ids.unique() if (ids == token).sum() >= 24 and token >= len(tiny.SPECIAL_TOKENS)]
    assert len({int((ids == letter).sum()) for letter in letters}) == 2
    for letter in letters:
        bound = 5 / (((ids == letter).sum() + 2) * 16).sqrt()  # with a token before the text and one after it
        assert 0.95 * bound < noise[ids == letter].max() <= 1.001 * bound
        assert 0.95 * bound < -noise[ids == letter].min() <= 1.001 * bound
