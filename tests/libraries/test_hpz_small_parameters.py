import pytest
import torch
import torch.distributed as dist

from dscompat.shims.patching import registry
from tests import ranks
from tests.contract import models as contract_models
from tests.gradients import repairs
from tests.search.cases import Case
from tests.search.loop import compare_with_pytorch
from tests.tiers import mark_slow


def shard_one_element_with_hpz(directory):
    compare_with_pytorch(Case(stage=3, zero={"zero_hpz_partition_size": 3}, experts=True, updates=2), directory)
    errors = [None] * 3
    with registry.restrict_repairs(repairs.list_fault_ids_except("hpz-small-weight")):
        init = registry.load_deepspeed().zero.Init(
            config_dict_or_path=contract_models.build_config(3, zero_hpz_partition_size=3)
        )
        bias = torch.nn.Parameter(torch.zeros(1))
        init._convert_to_deepspeed_param(bias)
        try:
            bias.partition()
        except IndexError as error:
            errors[0] = str(error)
    dist.all_gather_object(errors, errors[0])
    return errors


@pytest.mark.ranks
@pytest.mark.parametrize("cell", ["0.16.3", *mark_slow(["0.14.4", "0.19.4"])])
def test_hpz_shards_parameter_smaller_than_world_size(cell, tmp_path):
    errors = ranks.run(3, shard_one_element_with_hpz, tmp_path, cell=cell)
    assert errors[:2] == [None, None]
    assert "start out of range" in errors[2]
