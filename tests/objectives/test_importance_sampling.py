import math

import pytest
import torch

from dscompat.objectives.importance_sampling import geometric_importance_weights, importance_weights

# The ratios of row 0 are 4, masked, 1/2 and NaN. Those of row 1 are 8 and 2.
MASK = torch.tensor([[True, False, True, True], [True, True, False, False]])
LOGPS = torch.full(MASK.shape, -5.0)
SAMPLING_LOGPS = LOGPS - torch.tensor([[4, 100, 0.5, math.nan], [8, 2, 100, 100]]).log()


def assert_weights(actual, expected):
    torch.testing.assert_close(actual.expand_as(MASK)[MASK], torch.tensor(expected, dtype=torch.float32))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [3, 0.75, 1, 3, 2]),
        ("token_mask", [0, 0, 1, 0, 2]),
        ("sequence_truncate", [2, 2, 2, 3, 3]),
        ("sequence_mask", [2, 2, 2, 0, 0]),
    ],
)
def test_masked_tokens_and_nan_log_probs_have_ratio_one(mode, expected):
    assert_weights(importance_weights(LOGPS, SAMPLING_LOGPS, MASK, mode=mode, low=0.75, high=3)[0], expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [3, 0.5, 1, 3, 2]),
        ("token_mask", [0, 0.5, 1, 0, 2]),
        ("sequence_truncate", [2 ** (1 / 3)] * 3 + [3, 3]),
        ("sequence_mask", [4, 0.5, 1, 0, 0]),
    ],
)
def test_geometric_mean_covers_only_unmasked_tokens(mode, expected):
    assert_weights(geometric_importance_weights(LOGPS, SAMPLING_LOGPS, MASK, mode=mode, high=3)[0], expected)


def test_overflowing_ratio_is_masked():
    weights, is_outside = importance_weights(LOGPS, LOGPS - 100, MASK, mode="sequence_mask", low=None, high=3)
    assert (weights.tolist(), is_outside.all()) == ([[0], [0]], True)
