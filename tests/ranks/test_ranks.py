"""What a developer sees when a test fails on a rank."""

import pytest
import torch
import torch.distributed as dist

from ranks import RankError, World
from reference import Product


def fail_on_rank_1():
    rows = [7, 9 + dist.get_rank()]
    assert sum(rows) == 16


def fail_in_a_helper():
    Product([torch.ones(1, 1)], [torch.ones(1, 1)]).check(torch.ones(1, 1).half())


def test_a_failed_assert_shows_its_rank_and_values():
    with World(2) as world, pytest.raises(RankError, match=r"(?s)rank 1: .*assert 17 == 16.*sum\(\[7, 10\]\)"):
        world.run(fail_on_rank_1)
    with World(1) as world, pytest.raises(RankError, match=r"assert torch\.float16 == torch\.float32"):
        world.run(fail_in_a_helper)
