"""The primitives that a stored program may name, and the parameters that each must have.

This is the reader's first line of defence: a primitive's shape rule assumes parameters of the right form. Primitives
that can reach outside the program, such as `host_call` and `foreign_call`, are not listed; nor are those whose
shape rule traces a body, which could take any time. Entries are never removed.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import ArrayImpl
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr
from cotan._core.mesh import AbstractMesh, Mesh
from cotan._core.primitive import Primitive
from cotan._core.sharding import NamedSharding, PartitionSpec
from cotan._core.sizes import is_symbolic
from cotan.lax import linalg
from cotan.program._types import MAX_BYTES, MAX_RANK
from cotan.program._wire import records

Test = Callable[[Any], bool]


def _exactly(*kinds: Any) -> Test:
    return lambda x: type(x) in kinds


def _either(*tests: Test) -> Test:
    return lambda x: any(test(x) for test in tests)


def _tuple(test: Test, most: int | None = MAX_RANK, least: int = 0) -> Test:
    return lambda x: type(x) is tuple and least <= len(x) <= (most or len(x)) and all(map(test, x))


def _integer(least: int, most: int = MAX_BYTES) -> Test:
    return lambda x: type(x) is int and least <= x <= most


def _record(kind: Any) -> Test:
    return lambda x: type(x) is kind and all(map(_axes, x))


def _is_dtype(x: Any) -> bool:
    return isinstance(x, (np.dtype, dtypes.ExtendedDType))


def _is_precision(x: Any) -> bool:
    if type(x) is lax.DotAlgorithm:
        return all(isinstance(dtype, np.dtype) for dtype in x[:3]) and all(type(n) in (int, bool) for n in x[3:])
    return type(x) in (lax.Precision, lax.DotAlgorithmPreset) or _tuple(_exactly(lax.Precision), 2, 2)(x)


_axis, _count = _integer(0, MAX_RANK), _integer(0)
_size, _step, _offset = (_either(_integer(least), is_symbolic) for least in (0, 1, -MAX_BYTES))
_axes, _graph = _tuple(_axis), _exactly(ClosedJaxpr)

FORMS: dict[str, Test] = {
    "flag": _exactly(bool),
    "int": _integer(-(1 << 63), 1 << 63),
    "number": _exactly(bool, int, float, complex),
    "text": _exactly(str),
    "data": lambda x: True,
    "count": _count,
    "counts": _tuple(_count),
    "axis": _axis,
    "axes": _axes,
    "one_axis": _tuple(_axis, 1, 1),
    "size": _size,
    "offset": _offset,
    "shape": _tuple(_size),
    "sizes": _tuple(_size, None, 1),
    "steps": _tuple(_step),
    "pads": _tuple(_tuple(_offset, 2, 2)),
    "pad_config": _tuple(_tuple(_offset, 3, 3)),
    "dtype": _is_dtype,
    "type": _exactly(ShapedArray),
    "types": _tuple(_exactly(ShapedArray), None),
    "arrays": _tuple(_exactly(ArrayImpl), None),
    "graph": _graph,
    "graphs": _tuple(_graph, None),
    "branches": _tuple(_graph, None, 1),
    "solvers": _tuple(lambda x: x is None or _graph(x), 3, 3),
    "open_graph": _exactly(Jaxpr),
    "dot": _tuple(_tuple(_axes, 2, 2), 2, 2),
    "gather": _record(lax.GatherDimensionNumbers),
    "scatter": _record(lax.ScatterDimensionNumbers),
    "conv": _record(lax.ConvDimensionNumbers),
    "mode": _exactly(lax.GatherScatterMode),
    "precision": _is_precision,
    "accuracy": _exactly(lax.Tolerance, lax.AccuracyMode),
    "rounding": _exactly(lax.RoundingMethod),
    "fft": _exactly(lax.FftType),
    "rng": _exactly(lax.RandomAlgorithm),
    "method": _exactly(linalg.EighImplementation, linalg.EigImplementation, linalg.SvdAlgorithm),
    "comparison": lambda x: x is lax.ge_p or x is lax.le_p,
    "generator": records.is_generator,
    "words": lambda x: type(x) is str and x in ("xor", "high_first", "low_first"),
    "policy": lambda x: type(x) is str and x in records.POLICIES,
    "none": lambda x: x is None,
    "mesh": _exactly(Mesh, AbstractMesh),
    "sharding": _exactly(NamedSharding),
    "partitions": _tuple(_exactly(PartitionSpec), None),
    "name": records.is_axis_name,
    "names": _tuple(records.is_axis_name),
    "groups": _tuple(_tuple(_count, None, 1), None),
}

_SCATTER = (
    "dimension_numbers:scatter mode:mode unique_indices:flag indices_are_sorted:flag update_jaxpr:open_graph? "
    "update_consts:arrays"
)
_WINDOWS = "window_dimensions:steps window_strides:steps padding:pads [base_dilation:steps] [window_dilation:steps]"
_GROUPED = "axis_name:names axis_index_groups:groups? axis_size:count"
_ACCURATE = "[accuracy:accuracy?]"
_RULE = "call_jaxpr:graph num_consts:count rule_name:text"

# For each module: primitives, and their parameters as `key:form`. `?` allows None, and brackets allow leaving it out.
TABLE = {
    "lax._arithmetic": {
        "add add_any sub neg div rem fma abs sign max min clamp floor ceil square stop_gradient copy": "",
        "mul": "[out_dtype:none]",
        "sqrt": _ACCURATE,
        "round": "rounding_method:rounding",
        "integer_pow": "y:int",
    },
    "lax._elementary": {
        "exp exp2 expm1 log log1p logistic rsqrt cbrt sin cos tan asin acos atan sinh cosh tanh": _ACCURATE,
        "asinh acosh atanh erf erfc erf_inv atan2 pow": _ACCURATE,
    },
    "lax._logic": {
        "eq ne lt le gt ge eq_to le_to lt_to is_finite and or xor not population_count clz select_n": "",
        "shift_left shift_right_logical shift_right_arithmetic": "",
    },
    "lax._special": {
        "lgamma digamma trigamma polygamma zeta gamma_density beta_density igamma igammac igamma_grad_a": "",
        "random_gamma_grad regularized_incomplete_beta bessel_i0e bessel_i1e": "",
    },
    "lax._representation": {"nextafter mulhi": "", "reduce_precision": "exponent_bits:count mantissa_bits:count"},
    "lax._convert": {
        "convert_element_type": "new_dtype:dtype weak_type:flag [sharding:sharding?]",
        "bitcast_convert_type": "new_dtype:dtype",
        "real imag complex": "",
        "conj": "[input_dtype:dtype]",
    },
    "lax._creation": {
        "iota": "dtype:dtype shape:shape dimension:axis [sharding:sharding?]",
        "dim_as_value": "dim:offset dtype:dtype",
    },
    "lax._shapes": {
        "broadcast_in_dim": "shape:shape broadcast_dimensions:axes [sharding:sharding?]",
        "reshape": "new_sizes:shape dimensions:axes? [sharding:sharding?]",
        "transpose": "permutation:axes",
        "squeeze rev": "dimensions:axes",
        "tile": "reps:shape",
    },
    "lax._slicing": {
        "slice": "start_indices:shape limit_indices:shape strides:steps?",
        "pad": "padding_config:pad_config",
        "concatenate": "dimension:axis",
        "split": "sizes:sizes axis:axis",
        "stack unstack": "axis:axis",
    },
    "lax._dynamic": {"dynamic_slice": "slice_sizes:shape", "dynamic_update_slice": ""},
    "lax._gather": {
        "gather": "dimension_numbers:gather slice_sizes:shape mode:mode fill_value:number? unique_indices:flag "
        "indices_are_sorted:flag"
    },
    "lax._scatter": {"scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": _SCATTER},
    "lax._reductions": {
        "reduce_sum": "axes:axes [out_sharding:sharding?]",
        "reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor": "axes:axes",
        "argmax argmin": "axes:one_axis index_dtype:dtype",
    },
    "lax._cumulative": {"cumsum cumprod cummax cummin cumlogsumexp": "axis:axis reverse:flag"},
    "lax._sort": {
        "sort": "dimension:axis is_stable:flag num_keys:count",
        "top_k": "k:size axis:axis",
        "approx_top_k": "k:size reduction_dimension:int recall_target:number is_max_k:flag "
        "reduction_input_size_override:int aggregate_to_topk:flag",
    },
    "lax._search": {"searchsorted": "right:flag"},
    "lax._dot": {
        "dot_general": "dimension_numbers:dot [precision:precision?] preferred_element_type:dtype? "
        "[out_sharding:sharding?]"
    },
    "lax._convolution": {
        "conv_general_dilated": "window_strides:steps padding:pads lhs_dilation:steps rhs_dilation:steps "
        "dimension_numbers:conv feature_group_count:size batch_group_count:size precision:precision? "
        "preferred_element_type:dtype? [out_sharding:sharding?]"
    },
    "lax._pooling": {
        "reduce_window_sum reduce_window_max reduce_window_min": _WINDOWS,
        "select_and_gather_add select_and_scatter_add": f"{_WINDOWS} select_prim:comparison",
    },
    "lax._fft": {"fft": "fft_type:fft fft_lengths:shape"},
    "lax._call": {"jit": "jaxpr:graph name:text"},
    "lax._scan": {"scan": "jaxpr:graph length:size num_consts:count num_carry:count reverse:flag unroll:number"},
    "lax._while": {"while": "cond_jaxpr:graph body_jaxpr:graph cond_nconsts:count body_nconsts:count"},
    "lax._cond": {"cond": "branches:branches"},
    "lax._lanes": {"active_lanes": "borrow:flag", "lane_max": ""},
    "lax._remat": {"remat2": "jaxpr:graph prevent_cse:flag differentiated:flag policy:policy?", "name": "name:text"},
    "lax._barrier": {"optimization_barrier": ""},
    "lax._composite": {"composite": "jaxpr:graph name:text version:int attributes:data"},
    "lax._implicit": {"custom_root custom_linear_solve": "const_lengths:counts jaxprs:solvers"},
    "lax._custom_call": {
        "custom_jvp_call custom_vjp_call": f"{_RULE} jvp:graph? forward:graph? backward:graph?",
        "custom_lin": "num_res:count out_avals:types bwd:graph",
    },
    "lax._threefry": {"threefry": "output:words", "threefry2x32": ""},
    "lax._rng": {
        "rng_bit_generator": "shape:shape dtype:dtype algorithm:rng [out_sharding:sharding?]",
        "rng_uniform": "shape:shape",
    },
    "lax._placement": {"sharding_constraint": "sharding:sharding"},
    "lax._collectives": {
        "psum pmax pmin psum_invariant": "axes:names axis_index_groups:groups?",
        "pvary assume_invariant": "axes:names",
        "all_gather": f"{_GROUPED} all_gather_dimension:axis tiled:flag",
        "reduce_scatter": f"{_GROUPED} scatter_dimension:axis tiled:flag",
        "all_to_all": f"{_GROUPED} split_axis:axis concat_axis:axis",
        "ppermute": "axis_name:names perm:groups",
        "axis_index": "axis_name:name",
    },
    "_parallel.manual": {
        "shard_map": "jaxpr:graph mesh:mesh manual_axes:names check_vma:flag in_specs:partitions out_specs:partitions"
    },
    "lax.linalg._cholesky": {"cholesky cholesky_update": "", "symmetric_product": "alpha:number beta:number"},
    "lax.linalg._determinant": {"det slogdet": ""},
    "lax.linalg._eigen": {
        "eigvalsh": "lower:flag",
        "eigh": "lower:flag sort_eigenvalues:flag subset_by_index:none algorithm:method?",
        "eig": "compute_left_eigenvectors:flag compute_right_eigenvectors:flag enable_eigvec_derivs:flag "
        "implementation:method?",
    },
    "lax.linalg._lu": {
        "lu": "",
        "lu_pivots_to_permutation": "permutation_size:size",
        "factored_solve": "transpose:flag",
    },
    "lax.linalg._qr": {
        "geqrf householder_product": "",
        "geqp3": "[use_magma:flag?]",
        "ormqr": "left:flag transpose:flag",
        "qr": "pivoting:flag full_matrices:flag use_magma:flag?",
    },
    "lax.linalg._similarity": {
        "schur": "compute_schur_vectors:flag sort_eig_vals:flag select_callable:none",
        "hessenberg": "",
        "tridiagonal": "lower:flag",
    },
    "lax.linalg._svd": {"svd": "full_matrices:flag compute_uv:flag subset_by_index:none algorithm:method?"},
    "lax.linalg._triangular": {
        "triangular_solve": "left_side:flag lower:flag transpose_a:flag conjugate_a:flag unit_diagonal:flag"
    },
    "lax.linalg._tridiagonal": {"tridiagonal_solve": "perturb_singular:flag", "eigh_tridiagonal": "vectors:flag"},
    "random._gamma": {"random_gamma": "log_space:flag"},
    "random._primitives": {
        "random_seed random_wrap": "impl:generator",
        "random_unwrap random_fold_in": "",
        "random_split": "shape:shape",
        "random_bits": "bit_width:count shape:shape",
    },
    "scipy.special._bessel": {"bessel_i0 bessel_i1": ""},
    "scipy.special._entropy": {"logit xlogy xlog1py": ""},
    "scipy.special._gamma": {"gammasgn gamma complex_digamma loggamma betaln beta poch riemann_zeta": ""},
    "scipy.special._hypergeometric": {"hyp1f1 hyp2f1": ""},
    "scipy.special._integrals": {"expn expi spence sine_integral cosine_integral": ""},
    "scipy.special._normal": {
        "ndtr ndtri erfcx log_ndtr log_ndtr_slope wofz dawsn fresnel_sine fresnel_cosine owens_t": ""
    },
    "program._primitives": {
        "label": "name:text",
        "attachment": "jaxprs:graphs metadata:data",
        "sparse_cross_entropy": "axis:axis",
        "custom_call": "target:text version:count result:type",
    },
}
_HOMES = {
    name: (module, keys) for module, rows in TABLE.items() for names, keys in rows.items() for name in names.split()
}
NAMES = tuple(_HOMES)


@functools.lru_cache(maxsize=2 * len(NAMES))
def primitive_named(name: str) -> Primitive | None:
    """The listed primitive of this name, if there is one."""
    if name not in _HOMES:
        return None
    members = vars(importlib.import_module(f"cotan.{_HOMES[name][0]}")).values()
    return next(x for x in members if isinstance(x, Primitive) and x.name == name)


@functools.cache
def _fields(name: str) -> dict[str, tuple[str, bool]]:
    """For each parameter, its form and whether it must be there."""
    entries = [(entry.strip("[]").split(":"), not entry.startswith("[")) for entry in _HOMES[name][1].split()]
    return {key: (form, required) for (key, form), required in entries}


def fault(name: str, params: Mapping[str, Any]) -> str | None:
    """What is wrong with the form of a listed primitive's parameters, if anything is."""
    fields = _fields(name)
    for key, value in params.items():
        if key not in fields:
            return f"{name} has no parameter {key!r:.50}"
        form = fields[key][0]
        if not (value is None and form.endswith("?")) and not FORMS[form.rstrip("?")](value):
            return f"the parameter {key} of {name} does not have the form {form!r}"
    missing = [key for key, (_, required) in fields.items() if required and key not in params]
    return f"{name} lacks the parameter {missing[0]}" if missing else None
