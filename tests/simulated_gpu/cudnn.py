"""The part of cuDNN's Python front end that Cotan uses, computed with NumPy from the definitions in its manual.

`tests/cuda/against_vendor.py` gives the same graphs to the real one.
"""

import enum
from types import SimpleNamespace

import numpy as np

from simulated_gpu import driver
from simulated_gpu.libraries import array, scribble

data_type = SimpleNamespace(HALF="float16", BFLOAT16="bfloat16", FLOAT="float32", DOUBLE="float64")
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
numerical_note = enum.Enum("numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION")


class cudnnGraphNotSupportedError(Exception):
    pass


def create_handle():
    return SimpleNamespace(context=driver.current(), stream=None)


def set_stream(*, handle, stream):
    handle.stream = stream


class _Tensor:
    def __init__(self, dtype, dim=None, stride=None):
        self.dtype, self.dim, self.stride, self.is_real = dtype, dim, stride, dim is not None

    def _with(self, name, value):
        setattr(self, name, value)
        return self

    def set_output(self, flag):
        return self._with("is_real", flag)

    def set_dim(self, dim):
        return self._with("dim", dim)

    def set_stride(self, stride):
        return self._with("stride", stride)

    def set_data_type(self, dtype):
        return self._with("dtype", dtype)


def _convolve(operation, x, w, y, padding, stride, dilation):
    """All three operations are sums over the same triples of elements. The one that is computed starts as zeros."""
    groups, inner = x.shape[1] // w.shape[1], (..., *[slice(p, p + n) for p, n in zip(padding, x.shape[2:])])
    padded = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in padding]])
    sizes = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(padded.shape[2:], w.shape[2:], dilation, stride)]
    assert y.shape == (len(x), len(w), *sizes) and groups * w.shape[1] == x.shape[1] and len(w) % groups == 0
    for group, *tap in np.ndindex(groups, *w.shape[2:]):
        ins, outs = (slice(group * n, (group + 1) * n) for n in (w.shape[1], len(w) // groups))
        window = [slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in zip(tap, dilation, sizes, stride)]
        image, weights, loss = padded[:, ins, *window], w[outs, :, *tap], y[:, outs]
        if operation == "fprop":
            loss += np.einsum("nc...,kc->nk...", image, weights)
        elif operation == "dgrad":
            image += np.einsum("nk...,kc->nc...", loss, weights)
        else:
            weights += np.einsum("nc...,nk...->kc...", image, loss).reshape(*weights.shape, -1).sum(-1)
    return {"fprop": y, "dgrad": padded[inner], "wgrad": w}[operation]


def _scores(q, k, scale, causal):
    scores = scale * q @ np.repeat(k, q.shape[1] // k.shape[1], 1).mT
    return np.where(np.tri(*scores.shape[2:], dtype=bool) | (not causal), scores, -np.inf)


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type == compute_data_type == ("float64" if io_data_type == "float64" else "float32")
        self.dtype, self.handle, self.stages, self.is_supported = io_data_type, handle, [], True

    def tensor(self, *, dim, stride):
        return _Tensor(self.dtype, dim, stride)

    def _operation(self, name, inputs, count, compute):
        self.name, self.inputs, self.compute = name, inputs, compute
        self.outputs = [_Tensor(self.dtype) for _ in range(count)]
        return self.outputs if count > 1 else self.outputs[0]

    def _convolution(self, operation, inputs, order, padding, stride, dilation):
        assert len(padding) == len(stride) == len(dilation) == len(inputs[0].dim) - 2 in (2, 3) and min(padding) >= 0

        def compute(*arrays):
            every = [*arrays, np.zeros(self.outputs[0].dim)]
            return [_convolve(operation, *[every[n] for n in order], padding, stride, dilation)]

        return self._operation(f"conv_{operation}", inputs, 1, compute)

    def conv_fprop(self, image, weight, *, padding, stride, dilation):
        return self._convolution("fprop", [image, weight], (0, 1, 2), padding, stride, dilation)

    def conv_dgrad(self, loss, filter, *, padding, stride, dilation):
        return self._convolution("dgrad", [loss, filter], (2, 1, 0), padding, stride, dilation)

    def conv_wgrad(self, image, loss, *, padding, stride, dilation):
        return self._convolution("wgrad", [image, loss], (0, 2, 1), padding, stride, dilation)

    def sdpa(self, q, k, v, *, generate_stats, attn_scale, use_causal_mask):
        self.is_supported = q.dim[3] % 8 == 0 and q.stride[3] == 1

        def compute(q, k, v):
            scores = _scores(q, k, attn_scale, use_causal_mask)
            stats = np.logaddexp.reduce(scores, -1, keepdims=True)
            return np.exp(scores - stats) @ np.repeat(v, q.shape[1] // v.shape[1], 1), stats

        return self._operation("sdpa", [q, k, v], 2, compute)

    def sdpa_backward(self, q, k, v, o, dO, stats, *, attn_scale, use_causal_mask):
        self.is_supported = q.dim[3] % 8 == 0 and stats.dtype == "float32"

        def compute(q, k, v, o, do, stats):
            p, share = np.exp(_scores(q, k, attn_scale, use_causal_mask) - stats), q.shape[1] // k.shape[1]
            ds = attn_scale * p * (do @ np.repeat(v, share, 1).mT - (do * o).sum(-1, keepdims=True))
            dk, dv = (x.reshape(*k.shape[:2], share, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ do))
            return ds @ np.repeat(k, share, 1), dk, dv

        return self._operation("sdpa_backward", [q, k, v, o, dO, stats], 3, compute)

    def validate(self):
        assert all(x.is_real and len(x.dim) == len(x.stride) and min(x.dim) > 0 for x in self.inputs + self.outputs)
        self.stages.append("validated")

    def build_operation_graph(self):
        self.stages.append("built")

    def create_execution_plans(self, modes):
        self.stages.append("planned")

    def deselect_numeric_notes(self, notes):
        driver.machine.calls.update(f"without {note.name}" for note in notes)

    def check_support(self):
        if not self.is_supported or self.name in driver.machine.refused:
            raise cudnnGraphNotSupportedError
        self.stages.append("checked")

    def build_plans(self):
        assert self.stages == ["validated", "built", "planned", "checked"]

    def get_workspace_size(self):
        return 1024

    def execute(self, pointers, workspace, *, handle):
        assert handle.context is driver.current() and set(pointers) == {*self.inputs, *self.outputs}
        driver.machine.calls[self.name] += 1

        def run():
            arrays = {x: array(handle.context, at, x.dtype, x.dim, x.stride, 16) for x, at in pointers.items()}
            scribble(handle.context, workspace)
            for x, result in zip(
                self.outputs, self.compute(*[arrays[x].astype(float) for x in self.inputs]), strict=True
            ):
                assert result.shape == arrays[x].shape
                arrays[x][...] = result

        with driver.lock:
            driver.stream_of(handle.stream).add(self.name, run)
