"""The two innermost loops, as LLVM instructions. Each keeps a 4 by 16 block in eight registers.

LLVM does not auto-vectorize either one. Operands are addresses, and strides are in bytes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

ROWS, COLUMNS = 4, 16

# Callers leave out an intrinsic's first parameter, which Numba's type annotation does not reflect.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

_I8, _I16, _I32, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_INTEGERS, _FLOATS = ir.VectorType(_I32, 8), ir.VectorType(_F32, 8)
_HALVES = ir.VectorType(ir.HalfType(), 8)
_WORDS, _BYTES = ir.VectorType(_I16, 16), ir.VectorType(_I8, 16)
_CELLS = [(row, half) for row in range(ROWS) for half in range(2)]


class _Emitter:
    """Helpers that emit LLVM instructions."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def at(self, base: Any, *offsets: tuple[Any, Any]) -> Any:
        """The address `base` + index * stride, for each (index, stride)."""
        for pair in offsets:
            index, stride = (base.type(x) if isinstance(x, int) else x for x in pair)
            base = self.builder.add(base, self.builder.mul(index, stride))
        return base

    def load(self, kind: Any, address: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def broadcast(self, kind: Any, address: Any) -> Any:
        first = self.builder.insert_element(kind(None), self.load(kind.element, address), _I32(0))
        return self.builder.shuffle_vector(first, first, _INTEGERS(None))

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)

    def prefetch(self, address: Any) -> None:
        pointer = self.builder.inttoptr(address, _I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    def fold(self, count: Any, start: Sequence[Any], step: Callable[..., list[Any]]) -> list[Any]:
        """Loop `count` times, with `step(index, sums)` returning the next sums."""
        cells = [cgutils.alloca_once_value(self.builder, value) for value in start]
        with cgutils.for_range(self.builder, count) as loop:
            sums = step(loop.index, [self.builder.load(cell) for cell in cells])
            for value, cell in zip(sums, cells, strict=True):
                self.builder.store(value, cell)
        return [self.builder.load(cell) for cell in cells]


@intrinsic
def integer_tile(
    typing: Any,
    x: Any,
    x_stride: Any,
    x_scale: Any,
    w: Any,
    w_scale: Any,
    bias: Any,
    pairs: Any,
    out: Any,
    out_stride: Any,
    prefetch: Any,
    prefetch_step: Any,
) -> Any:
    """out = (x · w) * x_scale * w_scale + bias, for int16 rows and one panel of int8 weights.

    One instruction multiplies sixteen pairs and adds neighbours: twice the work of a float FMA.
    It also prefetches memory, starting at the address `prefetch`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[Any]) -> None:
        x, x_stride, x_scale, w, w_scale, bias, pairs, out, out_stride, prefetch, prefetch_step = (
            args
        )
        code = _Emitter(builder)

        def step(k: Any, sums: list[Any]) -> list[Any]:
            code.prefetch(code.at(prefetch, (k, prefetch_step)))
            halves = [code.load(_BYTES, code.at(w, (k, 32), (half, 16))) for half in range(2)]
            weights = [builder.sext(half, _WORDS) for half in halves]
            for cell, (row, half) in enumerate(_CELLS):
                pair = code.broadcast(_INTEGERS, code.at(x, (row, x_stride), (k, 4)))
                words = builder.bitcast(pair, _WORDS)
                product = code.call("llvm.x86.avx2.pmadd.wd", _INTEGERS, words, weights[half])
                sums[cell] = builder.add(sums[cell], product)
            return sums

        sums = code.fold(pairs, [_INTEGERS(None)] * len(_CELLS), step)
        for total, (row, half) in zip(sums, _CELLS, strict=True):
            scale = builder.fmul(
                code.broadcast(_FLOATS, code.at(x_scale, (row, 4))),
                code.load(_FLOATS, code.at(w_scale, (half, 32))),
            )
            offset = code.load(_FLOATS, code.at(bias, (half, 32)))
            value = builder.fadd(builder.fmul(builder.sitofp(total, _FLOATS), scale), offset)
            code.store(value, code.at(out, (row, out_stride), (half, 32)))

    return types.void(*[types.int64] * 11), emit


@intrinsic
def float_tile(
    typing: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    b_stride: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
    prefetch: Any,
) -> Any:
    """out += a · b, for four fp32 rows and sixteen fp16 columns. It prefetches from `prefetch`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[Any]) -> None:
        a, a_stride, b, b_stride, depth, out, out_stride, prefetch = args
        code = _Emitter(builder)

        def step(k: Any, sums: list[Any]) -> list[Any]:
            code.prefetch(code.at(prefetch, (k, b_stride)))
            for cell, (row, half) in enumerate(_CELLS):
                left = code.broadcast(_FLOATS, code.at(a, (row, a_stride), (k, 4)))
                right = builder.fpext(
                    code.load(_HALVES, code.at(b, (k, b_stride), (half, 16))), _FLOATS
                )
                sums[cell] = code.call("llvm.fma.v8f32", _FLOATS, left, right, sums[cell])
            return sums

        cells = [code.at(out, (row, out_stride), (half, 32)) for row, half in _CELLS]
        sums = code.fold(depth, [code.load(_FLOATS, cell) for cell in cells], step)
        for total, cell in zip(sums, cells, strict=True):
            code.store(total, cell)

    return types.void(*[types.int64] * 8), emit


@intrinsic
def half_bits(typing: Any, value: Any) -> Any:
    """A float as fp16, for which Numba has no type."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[Any]) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), _I16)

    return types.uint16(types.float32), emit


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[Any]) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit
