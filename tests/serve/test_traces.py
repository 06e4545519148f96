"""Traces of requests, in each format and as people save them."""

from pathlib import Path

import pytest

from icdsl import SpecError
from icdsl.readers.traces import trace as reader
from icdsl.readers.traces.trace import read_trace

SAMPLES = Path(__file__).parents[1] / "fuzz/samples"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "trace").write_text(text)
        return read_trace(tmp_path / "trace")

    return read


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-16 23:59:59.5000000", "2023-11-17 00:00:01.0000000"),
        ("2023-11-16T23:59:59.5Z", "2023-11-17T01:00:01+01:00"),
        ("2023/11/16 23:59:59.5", "2023-11-17 00:00:01 UTC"),
        ("11/16/2023 11:59:59.5 PM", "11/17/2023 12:00:01 AM"),
        ("16/11/23 23:59:59.5", "17/11/23 00:00:01"),
        ('"01.11.2023 23:59:59,5"', "02.11.2023 00:00:01"),
        ("16-Nov-2023 23:59:59.5", '"Fri, 17 Nov 2023 00:00:01 GMT"'),
        ("01/02/2023 10:00:00", "01/02/2023 10:00:01.5"),
        ("9:59:59.5", "10:00:01"),
        ("1700179199.5", "1700179201"),
        ("1700179199500", "1700179201000"),
        ("1700179199500000000", "1700179201000000000"),
    ],
)
def test_times_however_they_are_spelt_and_ordered(read, times):
    trace = read(f"{AZURE}{times[1]},30,3\n{times[0]},10,1\n{times[1]},30,3\n")
    assert (trace.arrivals.tolist(), trace.prompts.tolist()) == ([0, 1.5, 1.5], [10, 30, 30])


def test_requests_that_arrive_together_have_one_order(read):
    rows = [f"1,{100 + 7 * n},{n + 1}\n" for n in range(9)]
    assert read(AZURE + "".join(rows)).prompts.tolist() == read(AZURE + "".join(rows[::-1])).prompts.tolist()


def test_a_column_may_name_its_unit(read):
    assert read("Arrival (ms),ISL,OSL\n0,1,1\n250,1,1\n").arrivals.tolist() == [0, 0.25]


def test_only_mooncakes_own_names_and_format_mean_milliseconds(read):
    line = '{{"timestamp": {}, "{}": 1, "output_length": 1}}\n'.format
    for prompt, seconds in (("input_length", 0.25), ("prompt_tokens", 250)):
        assert read(line(0, prompt) + line(250, prompt)).arrivals.tolist() == [0, seconds]
    assert read(line(1.7e9, "input_length") + line(1.7e9 + 2, "input_length")).arrivals.tolist() == [0, 2]
    with pytest.raises(SpecError, match="seconds, or Mooncake's milliseconds"):
        read("timestamp,input_length,output_length\n0,1,1\n250,1,1\n")


def test_burstgpts_failed_requests_are_counted_and_left_out(read):
    header = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    trace = read(f"{header}2,GPT-4,9,0,9,API log\n5,ChatGPT,40,8,48,API log\n45,GPT-4,100,23,123,Conversation log\n")
    assert (trace.arrivals.tolist(), trace.outputs.tolist()) == ([0, 40], [8, 23])
    assert [(each.span.line, "1 request" in each.message) for each in trace.warnings] == [(2, True)]


def test_mooncakes_blocks_are_shared_only_after_the_same_prefix():
    trace = read_trace(SAMPLES / "trace.jsonl")
    assert (trace.arrivals.tolist(), trace.block_tokens) == ([0, 1.5, 2.25], 512)
    assert (trace.block_counts.tolist(), trace.blocks.tolist()) == ([2, 3, 1], [0, 1, 0, 1, 2, 3])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (AZURE + "0,5,5\n\n1,-5,5\n", 4, "is negative"),
        (AZURE + "0,5,5\n1,5,\n", 3, "is blank"),
        (AZURE + "0,5,5\n1,5.5,5\n", 3, "whole number"),
        (AZURE + "0,5,5\n1,5,5,5\n", 3, "has 4 cells"),
        (AZURE + "01/02/2024 10:00,5,5\n01/03/2024 10:00,5,5\n", 3, "day or its month"),
        (AZURE + "2024-01-02 10:00+02:00,5,5\n2024-01-02 10:00,5,5\n", 3, "no time zone"),
        (AZURE + "15:46.7,5,5\n", 2, "is not a time"),
        (AZURE + "45246.761,5,5\n45246.762,5,5\n", 2, "spreadsheet's days"),
        (AZURE, 1, "no request"),
        ("prompt,output\n1,1\n", 1, "no `time`"),
        ('{"time": 0, "prompt": 1, "output": 1}\n{"time": 0, "prompt": 1, "output": -1}\n', 2, "is negative"),
        ('{"time": 0, "prompt": 1, "output": 1}\n{"time": 0, "prompt": 1}\n', 2, "no `output`"),
        ('{"time": 0, "prompt": 1, "output": 1, "hash_ids": [1, 2, 3]}\n', 1, "3 `hash_ids`"),
    ],
)
def test_a_mistake_names_its_line(read, text, line, words):
    with pytest.raises(SpecError, match=words) as raised:
        read(text)
    assert [(each.code, each.span.line) for each in raised.value.diagnostics] == [("bad-trace", line)]


@pytest.mark.parametrize("limit", ["MOST_REQUESTS", "MOST_BLOCKS"])
def test_a_trace_past_a_limit_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(reader, limit, 2)
    with pytest.raises(SpecError, match="at most 2"):
        read((SAMPLES / "trace.jsonl").read_text())
