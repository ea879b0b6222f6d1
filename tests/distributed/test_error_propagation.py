"""An error that one rank raises inside `raise_on_all_ranks` reaches every rank, in the same category."""

import pytest

from dscompat import DataError
from dscompat._support import collectives
from dscompat.distributed.context import DistributedContext, SharedError
from dscompat.distributed.watchdog import Watchdog
from tests import ranks


def assert_data_error_propagates(failing_rank):
    context = DistributedContext(Watchdog(stall_seconds=600), sp_size=1, timeout_seconds=60)
    message = f"rank {failing_rank} cannot read its rows"

    def read_rows():
        if context.rank == failing_rank:
            raise DataError(message)

    with pytest.raises(DataError, match=f"^{message}$") as exc_info, context.raise_on_all_ranks("Reading the rows"):
        read_rows()
    assert isinstance(exc_info.value, SharedError)

    with pytest.raises(DataError, match=f"^{message}$"), collectives.raise_on_all_ranks("Reading the rows"):
        read_rows()


@pytest.mark.ranks
@pytest.mark.parametrize("failing_rank", [0, 1])
def test_error_on_one_rank_is_raised_on_all_ranks_with_its_category(failing_rank):
    ranks.run(2, assert_data_error_propagates, failing_rank)
