"""A case of `flashcomm check` that raises or crashes spoils no other."""

import os

import pytest

from commands import run_forked
from flashcomm.cli import check, check_cases
from ranks import World

ONLY = ["all_reduce", "plain"]


def break_the_group_in_bfloat16(case, group, device):
    if "bfloat16" in case.labels:
        check_cases.judge(case._replace(op=["all_reduce", "all_gather"][group.rank()]), group, device)
    return check_cases.judge(case, group, device)


def check_without_restarts():
    check.judge = break_the_group_in_bfloat16
    return check._check_all("cpu", [case for case in check_cases.all_cases("cpu") if set(ONLY) <= set(case.labels)])


def test_ranks_that_cannot_be_restarted_take_a_new_group():
    with World(2) as world:
        assert world.run(check_without_restarts) == [1, 1]


def crash_in_bfloat16(case, group, device):
    if "bfloat16" in case.labels and group.rank() == 1:
        os._exit(3)
    return check_cases.judge(case, group, device)


@pytest.mark.slow
def test_new_ranks_go_on_after_a_crash():
    result = run_forked(__name__, "check", "--only", *ONLY)
    verdicts = [line.split("|")[-1].split()[0] for line in result.stdout.splitlines() if line.startswith("| all_")]
    assert verdicts == ["ok", "FAILED:", "ok"], result.stdout + result.stderr
    assert "2 of 3 cases are right" in result.stdout
    assert result.returncode == 1


if __name__ == "__main__":
    from flashcomm.cli import main

    check.judge = crash_in_bfloat16
    raise SystemExit(main())
