import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotan as jax
import cotan.numpy as jnp
from cotan import program
from cotan.program import Session, SessionError, Status

X, Y = np.arange(6, dtype="float32").reshape(2, 3), np.array([1, 2, 3], "int32")
P = program.from_function(
    lambda x, y: (x * y, x.sum()), program.spec("float32", row=2, col=3), program.spec("int32", col=3)
)
DATA = program.dumps(P)


def outputs():
    return [np.zeros((2, 3), "float32"), np.zeros((), "float32")]


def status_of(call, *args):
    with pytest.raises(SessionError) as caught:
        call(*args)
    assert pickle.loads(pickle.dumps(caught.value)).status == caught.value.status
    return caught.value.status


def test_an_executor_fills_new_arrays_or_the_callers():
    executor, given = program.CpuExecutor(P), outputs()
    executor.launch([np.asfortranarray(X), jnp.asarray(Y)], given)
    for product, total in given, executor.launch([X, Y]), executor(X, Y), program.run_cpu(P, X, Y):
        assert (product == X * Y).all() and total == 15


def test_symbolic_sizes_work_even_where_each_needs_its_own_code():
    vector = program.spec("float32", n=jax.export.symbolic_shape("n")[0])
    for function, expected in (jnp.exp, np.exp), (jnp.fft.fft, np.fft.fft):
        executor = program.CpuExecutor(program.from_function(function, vector))
        for x in X[0], jnp.ravel(X):
            np.testing.assert_allclose(executor(x)[0], expected(x), atol=1e-4)
        with pytest.raises(ValueError, match="Rank mismatch"):
            executor(X)


def test_wide_types_need_no_flag():
    p = program.from_function(lambda x: x + 1e-12, program.spec("float64", n=2))
    np.testing.assert_array_equal(program.run_cpu(p, np.ones(2))[0], np.ones(2) + 1e-12, strict=True)


@pytest.mark.parametrize(
    "inputs, given, error",
    [
        ([X], None, program.ProgramError),
        ([X.T, Y], None, program.ProgramError),
        ([X, Y.astype("float32")], None, program.ProgramError),
        ([X, Y], outputs()[:1], program.ProgramError),
        ([X, Y], outputs()[::-1], program.ProgramError),
        ([X, Y], [jnp.zeros((2, 3)), outputs()[1]], ValueError),
        ([X, Y], [np.zeros((3, 2), "float32").T, outputs()[1]], ValueError),
        ([X, Y], [X, outputs()[1]], ValueError),
    ],
)
def test_an_executor_checks_its_arrays(inputs, given, error):
    with pytest.raises(error):
        program.CpuExecutor(P).launch(inputs, given)


def test_statuses_are_stable():
    names = "ok invalid_program unsupported_version invalid_handle invalid_buffer too_many_programs out_of_memory"
    assert [Status(n).name for n in range(9)] == [*names.split(), "compile_failed", "launch_failed"]


def test_a_session_runs_on_the_callers_memory():
    session = Session()
    handle = session.compile(DATA)
    assert handle == (0, 0)
    assert session.inputs(handle)[0] == (np.float32, (program.Dim("row", 2), program.Dim("col", 3)), 24, 4)
    assert [x.byte_size for x in session.outputs(handle)] == [24, 4]
    inputs, product, total = [X.copy(), Y.tobytes()], np.zeros((2, 3), "float32"), bytearray(4)
    assert session.invoke(handle, inputs, [product, total]) == Status.ok
    assert (product == X * Y).all() and struct.unpack("f", total) == (15,) and (inputs[0] == X).all()


MEMORY = np.zeros(64, "float32")
FROZEN = np.frombuffer(bytes(24), "float32")


@pytest.mark.parametrize(
    "inputs, given",
    [
        ([X], outputs()),
        ([X, Y], [*outputs(), MEMORY]),
        ([X[0], Y], outputs()),
        ([X, Y], [MEMORY, outputs()[1]]),
        ([X, Y.astype("float32")], outputs()),
        ([X, Y], [np.zeros(3, object), outputs()[1]]),
        ([X, [1, 2, 3]], outputs()),
        ([X, Y], None),
        ([MEMORY[:12:2], Y], outputs()),
        ([MEMORY.view("uint8")[1:25], Y], outputs()),
        ([X, Y], [FROZEN, outputs()[1]]),
        ([X, Y], [jnp.zeros((2, 3)), outputs()[1]]),
        ([MEMORY[:6], Y], [MEMORY[5:11], MEMORY[20:21]]),
        ([MEMORY[:6], MEMORY[1:4].view("int32")], [MEMORY[10:16], MEMORY[5:6]]),
        ([X, Y], [MEMORY[:6], MEMORY[5:6]]),
    ],
)
def test_bad_buffers_are_refused_before_anything_is_written(inputs, given):
    session = Session()
    assert status_of(session.invoke, session.compile(DATA), inputs, given) == Status.invalid_buffer
    assert not MEMORY.any()


def test_inputs_may_overlap_and_outputs_may_touch():
    session, memory = Session(), np.ones(13, "float32")
    session.invoke(session.compile(DATA), [memory[:6], memory[:3].view("int32")], [memory[6:12], memory[12:]])
    assert memory[12] == 6


def test_slots_are_reused_and_old_handles_fail():
    session = Session()
    handles = [session.compile(DATA) for _ in range(64)]
    assert handles == [(n, 0) for n in range(64)] and status_of(session.compile, DATA) == Status.too_many_programs
    session.release(handles[9]), session.release(handles[4])
    assert [session.compile(DATA) for _ in range(2)] == [(4, 1), (9, 1)]
    for handle in handles[4], program.Handle(-1, 0), program.Handle(64, 0), program.Handle(0.0, 0), None:
        calls = session.inputs, session.outputs, session.release, lambda x: session.invoke(x, [X, Y], outputs())
        assert {status_of(call, handle) for call in calls} == {Status.invalid_handle}


def test_each_failure_has_its_status_and_cause(monkeypatch):
    session, b = Session(), program.Builder("opaque")
    x = b.input("x", program.spec("float32", n=3))
    opaque = program.dumps(b.finish(b.custom_call("mystery", 1, [x], x.spec)))
    for data, status, cause in [
        (DATA[:-1], Status.invalid_program, program.WireError),
        (b"ACTP" + DATA[4:], Status.invalid_program, program.WireError),
        (DATA[:4] + struct.pack("<I", 99) + DATA[8:], Status.unsupported_version, program.WireError),
        (opaque, Status.compile_failed, program.ProgramError),
    ]:
        with pytest.raises(SessionError) as caught:
            session.compile(data)
        assert caught.value.status == status and isinstance(caught.value.__cause__, cause)

    def huge(x):
        return jax.lax.optimization_barrier(jnp.broadcast_to(x, (2**23, 2**23)))[-1, -1]

    handle = session.compile(program.dumps(program.from_function(huge, program.spec("float32"))))
    assert handle.index == 0
    assert status_of(session.invoke, handle, [MEMORY[:1]], outputs()[1:]) == Status.out_of_memory
    monkeypatch.setattr(type(program.CpuExecutor(P)._code), "run", lambda *_: 1 / 0)
    assert status_of(session.invoke, session.compile(DATA), [X, Y], outputs()) == Status.launch_failed


def test_threads_share_a_session():
    session = Session()

    def work(n):
        handle, given = session.compile(DATA), outputs()
        session.invoke(handle, [X + n, Y], given)
        session.release(handle)
        return handle, given[1]

    with ThreadPoolExecutor(4) as pool:
        handles, totals = zip(*pool.map(work, range(40)))
    assert len(set(handles)) == 40 and list(totals) == [15 + 6 * n for n in range(40)]


def test_bytes_that_a_type_does_not_have_are_refused():
    p = program.from_function(lambda flags: jnp.arange(2.0)[flags.astype(int)], program.spec("bool", n=2))
    session, result = Session(), np.zeros(2, "float32")
    handle = session.compile(program.dumps(p))
    assert session.invoke(handle, [b"\x01\x00"], [result]) == Status.ok and list(result) == [1, 0]
    assert status_of(session.invoke, handle, [b"\x01\xff"], [result]) == Status.invalid_buffer
    with pytest.raises(ValueError, match="no byte may exceed 1"):
        program.run_cpu(p, np.frombuffer(b"\x01\xff", bool))
