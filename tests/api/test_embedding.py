"""The library inside another program."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import icdsl

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "formats" / "1"
#: In a new process, so that the threads also race to import modules and to read the catalogue.
THREADS = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
import icdsl

def answer(path):
    return icdsl.plan(icdsl.load(path), time_limit=3600).to_dict()

sys.setswitchinterval(1e-4)
with ThreadPoolExecutor(len(sys.argv)) as pool:
    together = list(pool.map(answer, sys.argv[1:]))
print(json.dumps([together, [answer(path) for path in sys.argv[1:]]]))
"""


@pytest.fixture(scope="module")
def validator():
    schema = icdsl.answer_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_threads_get_the_answers_that_one_alone_gets(validator):
    paths = [ROOT / "specs" / f"{name}.icn" for name in ("llama8b", "allocate", "contention", "lossless", "profiled")]
    paths.append(ROOT / "tests" / "api" / "small.icn")
    done = subprocess.run([sys.executable, "-c", THREADS, *map(str, paths)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    together, alone = json.loads(done.stdout)
    assert together == alone
    for document in together:
        validator.validate(document)


def test_stored_answers_of_every_question_fit_the_schema(validator):
    paths = (ROOT / "tests").rglob("*.json")
    documents = (json.loads(path.read_text("utf-8")) for path in paths if "errors" not in path.parts)
    kinds = set()
    for document in (each for each in documents if isinstance(each, dict) and "answers" in each):
        validator.validate(icdsl.Result.from_dict(document).to_dict())
        kinds |= {answer["question"] for answer in document["answers"].values()}
    assert kinds == set(icdsl.answer_schema()["$defs"]["answer"]["properties"]["question"]["enum"])


def test_the_errors_of_bad_input_fit_the_schema(validator):
    with pytest.raises(icdsl.SpecError) as caught:
        icdsl.loads("node box { cpu = 4 }")
    validator.validate({"format": 1, "diagnostics": [each.to_dict() for each in caught.value.diagnostics]})


@pytest.mark.parametrize(
    ("key", "value"),
    [("status", "good"), ("metrics", {"step_time": "1 s"}), ("plan", {"stages": [{}]}), ("plan", {"layers": []})],
)
def test_the_schema_refuses_a_spoilt_answer(validator, key, value):
    document = json.loads((STORED / "plan.json").read_text("utf-8"))
    document["answers"]["split"][key] = value
    assert not validator.is_valid(document)


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs" / "answer.schema.json").read_text("utf-8"))
    assert published == icdsl.answer_schema(), "run `python docs/reference.py`"
