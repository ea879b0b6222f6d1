"""Test a sample of the model families on a GPU."""

import pytest
import torch

from tests import families, ranks
from tests.tiers import mark_slow
from tests.trainers import family_check, runs

pytestmark = pytest.mark.gpu


def describe_policy(model, directory):
    with family_check.disable_flex_attention():
        trainer = runs.build_trainer("sft", model, directory, bf16=None, trainer_kwargs={"eval_dataset": None})
    return runs.get_components(trainer).policy.uses_packing, trainer.model.dtype


@pytest.mark.parametrize(
    ("name", "modality"), [(name, modality) for name, modality, is_packed in families.NEWEST if is_packed]
)
def test_family_uses_packing_in_default_precision(name, modality, tmp_path):
    model = families.save_model(tmp_path / "model", name, modality)
    assert ranks.run(2, describe_policy, model, tmp_path / "run") == (True, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "modality", "is_packed"), [*families.NEWEST[:1], *mark_slow(families.NEWEST[1:] + families.UNUSUAL)]
)
def test_family_trains_correctly(name, modality, is_packed, tmp_path):
    verdict, padding_reason, _ = family_check.check_family(
        families.save_model(tmp_path / "model", name, modality), tmp_path
    )
    assert (verdict, padding_reason is None) == ("right", is_packed), padding_reason
