"""Which points a later run takes from the store, and which it plans again."""

import pytest
from study.cases import EXPERTS, MANY, Counting, answer, codes, column

import icdsl
from icdsl.study import store, version


@pytest.fixture
def run(tmp_path):
    """Gives the answer, and how many points were planned for it."""
    (tmp_path / "loads.json").write_text("[[1, 3]]")
    (tmp_path / "site.icn").write_text("param devices = 2")

    def run(text=MANY, params=None, around=None, **options):
        executor = Counting(*filter(None, [around]))
        spec = icdsl.loads(text, {"last": 4} | (params or {}) if "last" in text else params, folder=tmp_path)
        return answer(spec, **{"store": tmp_path / "store", "executor": executor} | options), len(executor.calls)

    return run


FILED = EXPERTS.replace("devices = 2", "devices = site.devices") + (
    'import "site.icn" as site\nstudy s { ask = p, vary { slots = [2] } }'
)


def test_a_second_run_plans_nothing_and_gives_the_same_answer(run):
    first, planned = run()
    assert planned == 4 and run() == (first, 0)


def test_a_longer_list_plans_only_the_new_points(run):
    run()
    assert run(params={"last": 6})[1] == 2


def test_other_objectives_plan_at_most_the_new_best_point_for_its_plan(run):
    run(MANY.replace("maximize", "minimize"))
    found, planned = run()
    assert planned == 1 and found == run(store=None)[0]


@pytest.mark.parametrize("option", [{"gap": 0.01}, {"exact": True}])
def test_other_options_reuse_nothing(run, option):
    run()
    assert run(**option)[1] == 4


def test_a_changed_spec_reuses_nothing(run):
    run()
    found, planned = run(MANY.replace("[[1, n]]", "[[0, n]]"))
    assert planned == 4 and column(found, "imbalance") == [2] * 4


def test_a_changed_data_file_or_import_reuses_nothing(run, tmp_path):
    assert run(FILED)[0].metrics["imbalance"] == 1.5
    (tmp_path / "loads.json").write_text("[[1, 4]]")
    assert run(FILED)[0].metrics["imbalance"] == 1.6
    (tmp_path / "site.icn").write_text("param devices = 1")
    assert run(FILED)[0].metrics["imbalance"] == 1


def test_a_file_that_changes_under_a_point_is_not_trusted(run, tmp_path):
    def edit_meanwhile(call, arguments):
        (tmp_path / "loads.json").write_text("[[1, 40]]")
        return call(*arguments)

    assert codes(run(FILED, around=edit_meanwhile)[0]) == ["changed-input"]
    (tmp_path / "loads.json").write_text("[[1, 3]]")
    assert run(FILED)[1] == 1


def test_another_version_reuses_nothing(run, monkeypatch):
    run()
    with monkeypatch.context() as patch:
        patch.setattr(icdsl, "__version__", "99.0")
        version.fingerprint.cache_clear()
        planned = run()[1]
    version.fingerprint.cache_clear()
    assert planned == 4


def test_the_fingerprint_covers_the_catalogue(tmp_path, monkeypatch):
    (tmp_path / "specs/std").mkdir(parents=True)
    monkeypatch.setattr(version, "DATA", tmp_path)
    before = version.fingerprint.__wrapped__()
    (tmp_path / "specs/std/devices.icn").write_text("device d {}")
    assert version.fingerprint.__wrapped__() != before


def test_a_point_that_reached_the_time_limit_is_not_saved(run):
    found, _ = run(time_limit=1e-9)
    assert found.stopped == "time" and "points-timed-out" in codes(found) and run()[1] == 4


def test_a_cancelled_study_keeps_its_rows_and_goes_on(run):
    said = []
    found, _ = run(params={"last": 9}, workers=1, progress=said.append, cancel=lambda: "left" in "".join(said))
    assert (found.status, found.stopped, found.verified, codes(found)) == ("unknown", "cancelled", False, ["cancelled"])
    assert column(found, "code") == [None] * 2 + ["not-run"] * 7
    assert run(params={"last": 9}) == (run(params={"last": 9}, store=None)[0], 7)


def test_a_torn_or_damaged_line_costs_its_own_point(run, tmp_path):
    first, _ = run()
    (file,) = (tmp_path / "store").iterdir()
    file.write_bytes(file.read_bytes().replace(b'"imbalance":1.5,', b'"imbalance":9.5,')[:-20])
    assert run() == (first, 2) and run() == (first, 0)


def test_two_runs_at_once_spoil_nothing(run):
    others = []

    def run_another(call, arguments):
        others.append(others or run())
        return call(*arguments)

    assert run(around=run_another)[0] == others[0][0] and run() == (others[0][0], 0)


def test_a_store_that_cannot_be_written_costs_only_a_warning(run, tmp_path):
    found, _ = run(store=tmp_path / "loads.json" / "inside")
    assert found.verified and codes(found) == ["not-saved"]


def test_a_store_past_its_limit_keeps_its_newer_half(run, tmp_path, monkeypatch):
    run(params={"last": 12})
    (file,) = (tmp_path / "store").iterdir()
    monkeypatch.setattr(store, "MOST_BYTES", file.stat().st_size - 1)
    assert 5 <= len(store.Journal(file)) <= 6
