"""The shipped specs show what their comments say."""

import pytest
from manual.pages import ROOT

import icdsl


@pytest.mark.parametrize("path", sorted((ROOT / "specs").glob("*.icn")), ids=lambda path: path.stem)
def test_a_shipped_spec_asks_a_question(path):
    assert icdsl.load(path).questions


def test_the_shipped_contention_is_worse_under_ecmp():
    spread, hashed = (
        icdsl.plan(icdsl.load(ROOT / "specs/contention.icn", params={"routing": routing})).answers["busy"]
        for routing in ("adaptive", "ecmp")
    )
    assert spread.verified and spread.metrics["time"] < hashed.metrics["time"] < hashed.metrics["worst_time"]


def test_the_shipped_slow_nic_costs_more_than_a_dead_one():
    answers = icdsl.plan(icdsl.load(ROOT / "specs/failures.icn"), only=["degraded", "weakest"]).answers
    assert answers["weakest"].metrics["step_time"] < answers["weakest"].metrics["worst_time"]
    assert answers["weakest"].metrics["worst_time"] < answers["degraded"].metrics["step_time"]
