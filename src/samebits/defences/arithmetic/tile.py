"""The innermost loop of the `int16` kernel, as LLVM vector code, since no auto-vectoriser keeps a tile in registers."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

ROWS = 6
LANES = 32 if binding.get_host_cpu_features().get("avx512bw") else 16
"""Two vector registers of int32."""
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


def _multiply_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Each int32 lane holds two int16. LLVM turns this into pmaddwd, vpdpwssd or smlal."""
    narrow, wide = ir.VectorType(_I16, 2 * LANES), ir.VectorType(_I32, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(each, narrow), wide) for each in (first, second)))
    halves = (ir.Constant(first.type, list(range(start, 2 * LANES, 2))) for start in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))


def _emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    rows, stride, panel, pairs, sums = arguments
    vector = ir.VectorType(_I32, LANES)

    def at(address: Any, kind: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

    totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(ROWS)]
    with cgutils.for_range(builder, pairs) as loop:
        columns = builder.load(at(panel, vector, loop.index), align=4)
        for row, total in enumerate(totals):
            pair = builder.load(at(rows, _I32, builder.add(loop.index, builder.mul(stride, _I64(row)))))
            single = builder.insert_element(vector(None), pair, _I32(0))
            spread = builder.shuffle_vector(single, single, vector(None))
            builder.store(builder.add(builder.load(total), _multiply_pairs(builder, spread, columns)), total)
    for row, total in enumerate(totals):
        builder.store(builder.load(total), at(sums, vector, _I64(row)), align=4)


@intrinsic  # type: ignore[untyped-decorator]
def multiply_tile(typing: Any, rows: Any, stride: Any, panel: Any, pairs: Any, sums: Any) -> Any:
    """Addresses of int32: `rows` (ROWS, stride) times `panel` (pairs, LANES) into `sums` (ROWS, LANES), modulo 2^32."""
    return types.void(*[types.int64] * 5), _emit


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit
