import gzip
import http.client
import json
import re
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest

import cotan as jax
import cotan.numpy as jnp
from cotan import profiler, program
from cotan.profiler import _recorder, _server


def recorded(folder):
    (path,) = folder.glob("plugins/profile/*/*.trace.json.gz")
    return [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if event["ph"] == "X"]


def of_kind(events, category):
    return [event for event in events if event["cat"] == category]


def line_of(event):
    file, line = re.match(r"(.*):(\d+) ", event["args"]["source"]).groups()
    with open(file) as source:
        return source.readlines()[int(line) - 1].strip()


def inside(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 1e-3


def model(w, x):
    with jax.named_scope("encoder"):
        with jax.named_scope("dense"):
            hidden = x @ w
        hidden = jax.nn.softmax(hidden)
    return hidden @ w.T


W, X = jnp.ones((96, 128)) / 96, jnp.linspace(0, 1, 200 * 96).reshape(200, 96)


def test_a_trace_ties_each_stage_and_kernel_to_its_line(tmp_path):
    jax.make_jaxpr(jax.nn.softmax)(X @ W)  # the library's trace of it is shared, and was made for this line
    function = jax.jit(lambda w, x: model(w, x))
    with profiler.trace(tmp_path), profiler.TraceAnnotation("outer", size=3):
        function(W, X)
    events = recorded(tmp_path)
    (outer,), (call,), (trace,) = (of_kind(events, kind) for kind in ("annotation", "call", "trace"))
    assert outer["name"] == "outer" and outer["args"]["size"] == "3" and all(inside(x, outer) for x in events)
    assert {"compile <lambda>", "translate", "plan"} <= {event["name"] for event in of_kind(events, "compile")}
    assert line_of(call) == line_of(trace) == "function(W, X)"
    kernels = of_kind(events, "kernel")
    assert all(inside(kernel, call) for kernel in kernels)
    assert {(line_of(x), x["args"].get("scope")) for x in kernels} == {
        ("hidden = x @ w", "encoder/dense"),
        ("hidden = jax.nn.softmax(hidden)", "encoder"),
        ("return hidden @ w.T", None),
    }
    assert (kernels[0]["args"]["flops"], kernels[0]["args"]["bytes"]) == (
        2 * 200 * 96 * 128,
        4 * (200 * 96 + 96 * 128 + 200 * 128),
    )


def test_jax_reads_the_same_spans_from_the_xplane_file(tmp_path):
    from jax.profiler import ProfileData

    with profiler.trace(tmp_path), profiler.TraceAnnotation("outer", size=3):
        jax.jit(model)(W, X)
    (plane,) = ProfileData.from_file(str(next(tmp_path.glob("**/*.xplane.pb")))).planes
    (line,) = plane.lines
    found = [(x.name, round(x.start_ns), round(x.duration_ns), dict(x.stats)) for x in line.events]
    details = lambda event: {key: str(value) for key, value in event["args"].items()}
    assert found == [(x["name"], round(1e3 * x["ts"]), round(1e3 * x["dur"]), details(x)) for x in recorded(tmp_path)]


def test_the_backward_pass_keeps_lines_and_scopes(tmp_path):
    with profiler.trace(tmp_path):
        jax.jit(jax.grad(lambda w: (model(w, X) ** 2).sum()))(W)
    products = [x for x in of_kind(recorded(tmp_path), "kernel") if x["args"]["kind"] == "product"]
    assert [line_of(x) for x in products if x["args"].get("scope") == "encoder/dense"] == ["hidden = x @ w"] * 2


def test_warm_functions_are_timed_only_during_a_trace_and_keep_their_results(tmp_path):
    traces = []
    function = jax.jit(lambda w, x: traces.append(0) or model(w, x))
    expected = [function(W, X) for _ in range(3)][0]
    with profiler.trace(tmp_path):
        for step in range(4):
            with profiler.StepTraceAnnotation("step", step_num=step):
                np.testing.assert_array_equal(function(W, X), expected)
    events = recorded(tmp_path)
    assert [x["args"]["step_num"] for x in of_kind(events, "annotation")] == list("0123")
    assert len(of_kind(events, "call")) == 4 and len(traces) == 1

    function(W, X), function(W, X)
    called = []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
    function(W, X), W + 1
    sys.setprofile(None)
    assert [file for file in called if re.search(r"cotan.(profiler|_backends.(cpu.timing|dispatch))", file)] == []


def test_the_summary_is_sorted_and_its_rates_follow_from_the_trace(tmp_path):
    with profiler.trace(tmp_path, create_perfetto_trace=True):
        for _ in range(3):
            jax.jit(model)(W, X)
    (folder,) = tmp_path.glob("plugins/profile/*")
    assert (folder / "summary.txt").read_text() == profiler.summary() and (folder / "perfetto_trace.json.gz").exists()
    rows = [re.split(r"\s{2,}", line.strip()) for line in profiler.summary().splitlines()[1:]]
    assert rows[0][3:5] == ["GB/s", "GFLOP/s"] and [x[2] for x in rows[1:]] == ["3"] * len(rows[1:])
    times = [float(row[0]) for row in rows[1:]]
    assert times == sorted(times, reverse=True)
    spans = [x for x in of_kind(recorded(tmp_path), "kernel") if x["args"].get("scope") == "encoder/dense"]
    (row,) = [row for row in rows if "encoder/dense" in row]
    for column, amount in (3, "bytes"), (4, "flops"):
        rate = sum(x["args"][amount] for x in spans) / sum(1e3 * x["dur"] for x in spans)
        assert float(row[column]) == pytest.approx(rate, abs=0.06)


def test_large_loop_bodies_are_opened_and_small_ones_timed_whole(tmp_path, monkeypatch):
    def looping(w, x):
        x = jax.lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x @ w), x)
        x = jax.lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: jnp.exp(x))
        return jax.lax.while_loop(lambda total: total < 1e5, lambda total: total + 1, x[0, 0])

    with profiler.trace(tmp_path):
        jax.jit(looping)(jnp.eye(96), X + 1)
    kernels = [x["args"] for x in of_kind(recorded(tmp_path), "kernel")]
    assert sum(x["kind"] == "product" for x in kernels) == 8 and not any("exp" in x["operations"] for x in kernels)
    (loop,) = [x for x in kernels if x["kind"] == "loop"]
    assert "flops" not in loop  # nobody counts its passes

    monkeypatch.setattr(_recorder, "MOST_SPANS", 3)
    with profiler.trace(tmp_path / "short"):
        jax.jit(looping)(jnp.eye(96), X + 1)
    assert len(recorded(tmp_path / "short")) <= 3 and re.search(r"%\s+7\s", profiler.summary())


def test_eager_operations_threads_programs_and_symbolic_sizes(tmp_path):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 96"), "float32")
    executor = program.CpuExecutor(program.from_function(lambda x: x @ W, shape))
    annotated = profiler.annotate_function(lambda rows: executor(np.ones((rows, 96), "float32")), name='a "b"\n')
    with profiler.trace(tmp_path):
        jnp.sin(W[0, 0])
        annotated(50)
        thread = threading.Thread(target=annotated, args=(70,))
        thread.start(), thread.join()
    events = recorded(tmp_path)
    assert [line_of(x) for x in of_kind(events, "eager") if x["name"] == "sin"] == ["jnp.sin(W[0, 0])"]
    assert [x["name"] for x in of_kind(events, "annotation")] == ['a "b"\n'] * 2
    assert [x["name"] for x in of_kind(events, "compile")].count("compile <lambda>") == 1
    products = [x for x in of_kind(events, "kernel") if x["args"]["kind"] == "product"]
    assert [x["args"]["flops"] for x in products] == [2 * rows * 96 * 128 for rows in (50, 70)]
    assert len({x["tid"] for x in products}) == 2


@pytest.mark.parametrize("function", [jnp.sum, jax.nn.softmax, jnp.cumsum, lambda x: x[:, None] @ x[None]])
def test_work_follows_a_symbolic_size(function, tmp_path):
    with profiler.trace(tmp_path):
        jax.jit(function, compiler_options={"symbolic_shapes": "b"})(np.ones(3000, "float32"))
    assert sum(x["args"].get("bytes", 0) for x in of_kind(recorded(tmp_path), "kernel")) >= 4 * 3000


def test_misuse_raises_and_loses_nothing(tmp_path):
    with pytest.raises(RuntimeError, match="No profile started"):
        profiler.stop_trace()
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        profiler.start_trace(tmp_path / "file")
    with pytest.raises(ZeroDivisionError), profiler.trace(tmp_path), profiler.TraceAnnotation("failing"):
        with pytest.raises(RuntimeError, match="already been started"):
            profiler.start_trace(tmp_path)
        raise ZeroDivisionError
    assert [x["name"] for x in recorded(tmp_path)] == ["failing"] and not profiler.TraceAnnotation.is_enabled()
    with profiler.trace(tmp_path, profiler_options=profiler.ProfileOptions()):
        pass
    assert len(list(tmp_path.glob("plugins/profile/*"))) == 2


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read()


def test_the_server_records_a_running_program():
    server, replies = profiler.start_server(0), []
    try:
        assert get(server.port, "/trace?seconds=1e9")[0] == 400
        asking = threading.Thread(target=lambda: replies.append(get(server.port, "/trace?seconds=500")))
        asking.start()
        while not profiler.TraceAnnotation.is_enabled():
            time.sleep(0.01)
        with profiler.TraceAnnotation("served"):
            pass
    finally:
        profiler.stop_server()  # which ends the capture
    asking.join()
    assert "served" in [x["name"] for x in json.loads(gzip.decompress(replies[0][1]))["traceEvents"]]
    with pytest.raises(ValueError, match="No active"):
        profiler.stop_server()


def test_the_perfetto_link_serves_the_trace_once(tmp_path, monkeypatch):
    replies, threads = [], []

    def open_link(text, flush):
        port, path = re.search(r"url=http://127.0.0.1:(\d+)(\S+)", text).groups()
        threads.append(threading.Thread(target=lambda: replies.append(get(int(port), path))))
        threads[0].start()

    monkeypatch.setattr(_server, "PERFETTO_PORT", 0)
    monkeypatch.setattr(_server, "print", open_link, raising=False)
    with profiler.trace(tmp_path, create_perfetto_link=True):
        pass
    threads[0].join()
    assert replies == [(200, next(tmp_path.glob("**/perfetto_trace.json.gz")).read_bytes())]


def fields(data):
    """A protocol buffer's values by field number."""
    found, stream = {}, iter(data)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + 128 * varint(next(stream))

    for tag in map(varint, stream):
        value = varint(next(stream))
        found.setdefault(tag >> 3, []).append(bytes(next(stream) for _ in range(value)) if tag & 7 else value)
    return found


def test_the_memory_profile_has_each_live_array_at_its_line(tmp_path):
    tracemalloc.start(30)
    try:
        kept, line = [jnp.zeros((123, 77)) + n for n in range(3)], sys._getframe().f_lineno
        kept.pop().delete()
        profiler.save_device_memory_profile(tmp_path / "memory.prof")
    finally:
        tracemalloc.stop()
    profile = fields(gzip.decompress((tmp_path / "memory.prof").read_bytes()))
    text = [x.decode() for x in profile[6]]
    assert [[text[x[n][0]] for n in (1, 2)] for x in map(fields, profile[1])] == [
        ["allocations", "count"],
        ["space", "bytes"],
    ]
    names = {x[1][0]: text[x[2][0]] for x in map(fields, profile[5])}
    places = {x[1][0]: names[fields(x[4][0])[1][0]] for x in map(fields, profile[4])}
    samples = {tuple(places[n] for n in x[1][:2]): x[2] for x in map(fields, profile[2])}
    assert samples["float32[123,77]", f"test_profiler.py:{line}"] == [2, 2 * 123 * 77 * 4]
