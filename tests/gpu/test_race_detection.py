"""Test that a race on the simulated GPU fails a test. The other GPU tests rely on this to detect races."""

import pytest
import torch

from tests import devices, ranks

pytestmark = pytest.mark.gpu


def read_on_another_stream(should_wait):
    tensor, stream = torch.ones(5, device="cuda"), torch.cuda.Stream()
    if should_wait:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return (tensor * 2).tolist()


def test_missing_stream_wait_is_reported_as_race():
    if not devices.uses_simulator():
        pytest.skip("only the simulated GPU reports races")
    assert ranks.run(ranks.get_default_world_size(), read_on_another_stream, should_wait=True) == [2] * 5
    with pytest.raises(pytest.fail.Exception, match="race: mul reads on stream"):
        ranks.run(ranks.get_default_world_size(), read_on_another_stream, should_wait=False)
