"""The fuzzer covers every primitive, passes, and finds and shrinks faults that are planted in the compiler."""

import subprocess
import sys

import numpy as np
import pytest
from fuzz import cases, coverage, transcript
from fuzz.campaign import Worker
from fuzz.cases import Case
from fuzz.checking import Mismatch, Settings, applied, check, compare
from fuzz.probes import DTYPES

import cotan
from cotan._core import config

pytestmark = pytest.mark.filterwarnings("ignore:Explicitly requested dtype")


@pytest.fixture
def python(request):
    def run(*args):
        folder = request.config.rootpath / "tests"
        return subprocess.run([sys.executable, *map(str, args)], cwd=folder, capture_output=True, text=True)

    return run


def test_every_primitive_and_dtype_is_generated_or_has_a_reason_not_to_be(python):
    primitives = set(python("-c", "from fuzz import coverage; print(*coverage.all_primitives())").stdout.split())
    one_step = lambda name, seed, **options: Case((((4, 6), "float32"),), ((name, seed),), 300, 1, **options)
    met = set().union(*(coverage.reached(one_step(name, 0)) for name in cases.PROBES))
    for name in set(cases.STEPS) - set(cases.PROBES):
        for seed in range(80 if name == "named_axis" else 20):
            met |= coverage.reached(one_step(name, seed, base=Settings(mesh={"d": 2})))
    met |= set().union(*(coverage.reached(one_step("any: lax.ne(x, y)", seed)) for seed in range(300)))
    for case in (
        one_step("symbolic general", 0, symbolic="axes"),
        one_step("named_axis", 1, base=Settings(mesh={"a": 2, "b": 2})),
    ):
        met |= check(case.function, case.arguments, case.settings)
    assert len(primitives) > 290 and set(coverage.LEFT_OUT) <= primitives
    assert sorted(primitives - met) == sorted(coverage.LEFT_OUT)
    assert met >= set(DTYPES)


@pytest.mark.parametrize("programs", [40, pytest.param(3000, marks=pytest.mark.slow)])
def test_the_command_runs_clean(python, programs):
    done = python("-m", "fuzz", "--programs", programs, "--seed", 0, "--jobs", 2)
    assert done.returncode == 0 and f"{programs} programs ran clean" in done.stdout, done.stdout + done.stderr


def size(case):
    return len(case.steps), sum(x.size for x in case.arguments)


@pytest.mark.parametrize("fault", ["fusion", "index", "update"])
def test_a_planted_fault_is_found_shrunk_and_written_as_a_test(fault, python, tmp_path):
    drawn = (case for case in map(cases.draw, range(2000)) if case.limit <= 300 and not case.base.oracle)
    with Worker(fault) as worker:
        case, outcome = next((case, outcome) for case in drawn if (outcome := worker.run(case)).kind)
        shrunk, outcome = worker.shrink(case, outcome)
    assert size(shrunk) < size(case) and len(shrunk.steps) <= 3 and outcome.kind
    source = transcript.as_test(shrunk, "found", outcome.message) + "test_found()"
    assert python("-c", source).returncode == 0
    planted = python("-c", f"from fuzz.faults import FAULTS; FAULTS[{fault!r}].start()\n{source}")
    assert planted.returncode < 0 or f"Mismatch: {outcome.kind}" in planted.stderr


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)])
def test_a_transcript_is_the_same_program(seeds):
    def traced(function, args, settings):
        with applied(settings):
            staged = settings.jit(function)
            with config.interpret(True):
                results.append(cotan.tree.map(lambda x: np.asarray(x).tobytes(), staged(*args)))

    for case in map(cases.draw, seeds):
        results, scope = [], {}
        exec(transcript.as_test(case, "it", "nothing"), scope)
        scope["check"] = traced
        scope["test_it"]()
        traced(case.function, case.arguments, case.settings)
        assert results[0] == results[1], case


@pytest.mark.parametrize("kind", ["hang", "crash"])
def test_a_worker_outlives_a_case_that_never_returns(kind):
    with Worker(kind, patience=2) as worker:
        assert worker.run(Case((((3,), "float32"),), (("binary", 0),), 20, base=Settings(threads=2))).kind == kind
        assert not worker.run(Case((((3,), "float32"),), (("binary", 0),), 20)).kind


@pytest.mark.parametrize(
    "ours, theirs, passes",
    [
        ([np.nan, np.inf], [-np.nan, np.inf], "equal bits close norm"),
        ([-0.0], [0.0], "equal close norm"),
        ([1.00001], [1], "close norm"),
        ([1e6, 2], [1e6, 1], "norm"),
        ([np.inf, 2], [np.inf, 1], ""),
        ([np.nan], [1], ""),
        ([3e38], [np.inf], ""),
        ([1, 1], [1], ""),
    ],
)
def test_comparisons(ours, theirs, passes):
    def accepts(comparison):
        try:
            with np.errstate(invalid="ignore"):
                compare(np.float32(ours), np.float32(theirs), comparison)
        except Mismatch:
            return False
        return True

    assert list(filter(accepts, ["equal", "bits", "close", "norm"])) == passes.split()
