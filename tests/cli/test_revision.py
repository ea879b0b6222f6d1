"""Test that `model_revision` selects a revision of a repository, in a local cache with the Hub's layout."""

import shutil

import pytest

from tests import forked, tiny
from tests.trainers import plain


@pytest.mark.ranks
def test_model_revision_selects_the_trained_snapshot(models, tmp_path):
    repository = tmp_path / "hub" / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "second")):
        commit = str(seed) * 40
        shutil.copytree(models(seed=seed), repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)

    rows = tiny.make_rows("sft", 4)
    forked.train(
        method="sft",
        model="org/tiny",
        model_revision="second",
        model_init_kwargs={"cache_dir": str(tmp_path / "hub")},
        dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        output_dir=tmp_path / "out",
        max_steps=1,
        prepare=enable_offline_mode,
    )
    main_loss, second_loss = (
        plain.compute_sft_loss(plain.load_model(models(seed=seed)), plain.encode_episodes(models(), rows))
        for seed in (0, 1)
    )
    assert second_loss.item() != pytest.approx(main_loss.item(), abs=1e-4)
    assert forked.read_metrics(tmp_path / "out")[0]["loss"] == pytest.approx(second_loss.item(), abs=1e-5)


def enable_offline_mode():
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = True
