"""A Numba type for 16 SIMD lanes that behaves like a small JAX array.

It has the arithmetic operators, `astype`, `jnp.where`, `jnp.sqrt`, `lax.bitcast_convert_type` and
`lax.population_count`. That is all that `hashing` and the schemes use, so kernels compile those
definitions unchanged. Unlike Numba's scalars, lanes wrap at their own width, and unlike its loops
they always vectorise. LLVM maps them to whatever registers the CPU has.

Nothing here checks bounds.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numba.extending
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import (
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from rp_jax.core import hashing

intrinsic: Any = numba.extending.intrinsic  # Callers pass no typing context, despite its stubs.

LANES = 16

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
"""Whether the CPU that Numba compiles for holds all lanes in one register."""

_I32 = ir.IntType(32)
_INDICES = ir.VectorType(_I32, LANES)


class Lanes(types.Type):
    """`LANES` numbers of one dtype."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, lanes: Lanes) -> Any:
    """`value` as lanes. A scalar takes their dtype, as a Python number does in JAX."""
    if isinstance(source, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(lanes), None)
    first = builder.insert_element(
        empty, context.cast(builder, value, source, lanes.dtype), _I32(0)
    )
    return builder.shuffle_vector(first, empty, _INDICES(None))


def _llvm(builder: Any, name: str, vector: Any, result: Any, *args: Any) -> Any:
    """Calls the LLVM intrinsic `name`, overloaded on the type `vector`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    full_name = f"llvm.{name}.v{LANES}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), args)


def _kind(dtype: Any) -> int:
    """An index into (float, signed, unsigned)."""
    return 0 if isinstance(dtype, types.Float) else 1 if getattr(dtype, "signed", False) else 2


def _elementwise(function: Any, emit: Callable[..., Any], *, compares: bool = False) -> None:
    """Defines a binary `function`. `emit(builder, kind, a, b)` gives its LLVM instruction."""

    def common(a: Any, b: Any) -> Any:
        lanes = {x for x in (a, b) if isinstance(x, Lanes)}
        return lanes.pop() if len(lanes) == 1 else None

    type_callable(function)(
        lambda _: lambda a, b: common(a, b) and (Lanes(types.boolean) if compares else common(a, b))
    )

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = common(*signature.args)
        a, b = (_broadcast(context, builder, args[i], signature.args[i], lanes) for i in (0, 1))
        return emit(builder, _kind(lanes.dtype), a, b)

    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(lower)


def _instruction(*names: str) -> Callable[..., Any]:
    return lambda builder, kind, a, b: getattr(builder, names[kind])(a, b)


def _comparison(sign: str) -> Callable[..., Any]:
    names = ("fcmp_ordered", "icmp_signed", "icmp_unsigned")
    return lambda builder, kind, a, b: getattr(builder, names[kind])(sign, a, b)


_elementwise(operator.add, _instruction("fadd", "add", "add"))
_elementwise(operator.sub, _instruction("fsub", "sub", "sub"))
_elementwise(operator.mul, _instruction("fmul", "mul", "mul"))
_elementwise(operator.truediv, _instruction("fdiv"))
_elementwise(operator.and_, _instruction("", "and_", "and_"))
_elementwise(operator.or_, _instruction("", "or_", "or_"))
_elementwise(operator.xor, _instruction("", "xor", "xor"))
_elementwise(operator.lshift, _instruction("", "shl", "shl"))
_elementwise(operator.rshift, _instruction("", "ashr", "lshr"))
_elementwise(operator.lt, _comparison("<"), compares=True)
_elementwise(operator.gt, _comparison(">"), compares=True)
_elementwise(operator.eq, _comparison("=="), compares=True)
_elementwise(hashing.times, _instruction("fmul"))  # LLVM fuses only when it is asked to


def _unary(function: Any, name: str) -> None:
    type_callable(function)(lambda _: lambda x: x if isinstance(x, Lanes) else None)
    lower_builtin(function, Lanes)(
        lambda context, builder, signature, xs: _llvm(builder, name, xs[0].type, xs[0].type, *xs)
    )


_unary(jnp.sqrt, "sqrt")
_unary(jax.lax.population_count, "ctpop")
type_callable(jnp.where)(lambda _: lambda mask, a, b: a if isinstance(a, Lanes) else None)


@lower_builtin(jnp.where, Lanes, Lanes, types.Any)
def _where(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    otherwise = _broadcast(context, builder, args[2], signature.args[2], signature.args[1])
    return builder.select(args[0], args[1], otherwise)


@templates.infer_getattr
class _Methods(templates.AttributeTemplate):
    key = Lanes

    @templates.bound_function("lanes.astype")
    def resolve_astype(self, lanes: Lanes, args: Any, keywords: Any) -> Any:
        return Lanes(args[0].dtype)(*args)


@lower_builtin("lanes.astype", Lanes, types.Any)
def _astype(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    source, target = signature.args[0].dtype, signature.return_type.dtype
    wider = target.bitwidth > source.bitwidth
    if _kind(target) == 0:
        name = ("fpext" if wider else "fptrunc", "sitofp", "uitofp")[_kind(source)]
    else:
        name = ("fptoui", "sext" if wider else "trunc", "zext" if wider else "trunc")[_kind(source)]
    return getattr(builder, name)(args[0], context.get_value_type(signature.return_type))


type_callable(jax.lax.bitcast_convert_type)(lambda _: lambda x, dtype: Lanes(dtype.dtype))


@lower_builtin(jax.lax.bitcast_convert_type, Lanes, types.Any)
def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of flat element `args[1]` of the contiguous array `args[0]`."""
    array = signature.args[0]
    element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
    return builder.bitcast(element, context.get_value_type(Lanes(array.dtype)).as_pointer())


@intrinsic
def splat(_: Any, x: Any) -> Any:
    """`x` in every lane."""
    lanes = Lanes(types.unliteral(x))
    return lanes(x), lambda context, builder, _, xs: _broadcast(context, builder, xs[0], x, lanes)


@intrinsic
def iota(_: Any) -> Any:
    """0, 1, ..., 15 as uint32."""
    return Lanes(types.uint32)(), lambda *_: _INDICES(list(range(LANES)))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array.flat[at:at + LANES]`."""
    return Lanes(array.dtype)(array, types.intp), lambda *a: a[1].load(_address(*a), align=1)


@intrinsic
def store(_: Any, array: Any, at: Any, x: Any) -> Any:
    """Sets `array.flat[at:at + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=1)

    return types.none(array, types.intp, Lanes(array.dtype)), emit


@intrinsic
def load_where(_: Any, array: Any, at: Any, mask: Any) -> Any:
    """As `load`, with zero and no memory access where `mask` is false."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = _address(context, builder, signature, args)
        return _llvm(
            builder, "masked.load", vector, vector, address, _I32(1), args[2], vector(None)
        )

    return Lanes(array.dtype)(array, types.intp, mask), emit


@intrinsic
def store_packed(_: Any, array: Any, at: Any, x: Any, mask: Any) -> Any:
    """Stores the lanes where `mask` is true, side by side from `at`. May overwrite one more."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, lanes, mask = _address(context, builder, signature, args), args[2], args[3]
        to = builder.bitcast(vector, lanes.type.element.as_pointer())
        if HAS_AVX512:
            _llvm(builder, "masked.compressstore", lanes.type, ir.VoidType(), lanes, to, mask)
            return
        # Elsewhere LLVM would branch on every lane, and random masks defeat branch prediction.
        flags = builder.zext(builder.bitcast(mask, ir.IntType(LANES)), _I32)
        with builder.if_else(builder.icmp_unsigned("==", flags, _I32(2**LANES - 1))) as branches:
            with branches[0]:
                builder.store(lanes, vector, align=1)
            with branches[1]:
                for lane in map(_I32, range(LANES)):
                    builder.store(builder.extract_element(lanes, lane), to)
                    to = builder.gep(to, [builder.and_(builder.lshr(flags, lane), _I32(1))])

    return types.none(array, types.intp, Lanes(array.dtype), mask), emit


def _elements(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The addresses of the flat elements of array `args[0]` that the lanes of `args[1]` name."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    indices = [builder.extract_element(args[1], _I32(lane)) for lane in range(LANES)]
    return [builder.gep(data, [builder.zext(i, ir.IntType(64))]) for i in indices]


@intrinsic
def take(_: Any, array: Any, indices: Any) -> Any:
    """`array.flat[indices]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = context.get_value_type(signature.return_type)(None)
        for lane, address in enumerate(_elements(context, builder, signature, args)):
            x = builder.insert_element(x, builder.load(address), _I32(lane))
        return x

    return Lanes(array.dtype)(array, indices), emit


@intrinsic
def add_at(_: Any, array: Any, indices: Any, x: Any) -> Any:
    """`np.add.at(array.flat, indices, x)`, for floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for lane, address in enumerate(_elements(context, builder, signature, args)):
            term = builder.extract_element(args[2], _I32(lane))
            builder.store(builder.fadd(builder.load(address), term), address)

    return types.none(array, indices, Lanes(array.dtype)), emit


@intrinsic
def count(_: Any, mask: Any) -> Any:
    """How many lanes are true."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.bitcast(args[0], ir.IntType(LANES))
        return builder.ctpop(builder.zext(flags, context.get_value_type(types.intp)))

    return types.intp(mask), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the CPU has it."""
    return c(c, c, c), lambda _, builder, __, xs: _llvm(
        builder, "fmuladd", xs[0].type, xs[0].type, *xs
    )


@intrinsic(prefer_literal=True)
def exchange(_: Any, x: Any, distance: Any) -> Any:
    """Lane `i` takes lane `i ^ distance`, for a constant `distance`."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    order = _INDICES([i ^ distance.literal_value for i in range(LANES)])
    return x(x, distance), lambda _, builder, __, xs: builder.shuffle_vector(xs[0], xs[0], order)


@functools.cache
def inline(function: Any) -> Any:
    """Lets kernels call a plain function on lanes, which Python can still call on JAX arrays."""
    return register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)


def inline_with_helpers(function: Any) -> None:
    """`inline` for `function` and for every function of its own module that it calls."""
    inline(function)
    for name in function.__code__.co_names:
        helper = function.__globals__.get(name)
        is_helper = inspect.isfunction(helper) and helper.__module__ == function.__module__
        if is_helper and helper not in (function, hashing.times):  # `times` has its own lowering.
            inline_with_helpers(helper)


for _function in (hashing.row_key, hashing.below, hashing.normal_pair):
    inline_with_helpers(_function)
