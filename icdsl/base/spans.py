"""Arrays as compiled code passes them around: an address and a length. These are types of numba's extension API.

A numba array is seven words, and each index is tested for being negative. A named tuple of twenty is unpacked and
packed again in every call, which slows the code and doubles its compile. Here the whole tuple is one pointer, to a
table of spans. A span of numbers or records has only `len`, `tail` and indexes from 0, all unchecked.
"""

import operator
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np
from numba import extending, from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numpy.typing import DTypeLike

Arrays = TypeVar("Arrays")

_numba: Any = extending
_LINE = 64


def spans(arrays: Arrays) -> Arrays:
    """A named tuple of contiguous arrays, as an argument for an entry point, which sees each as a span."""
    return cast(Arrays, _Table(arrays))


def zeros(kind: Callable[..., Arrays], **members: tuple[int, DTypeLike]) -> Arrays:
    """A named tuple of arrays of these lengths and types, each of which starts a cache line.

    They are one block, since a large one gets huge pages and is reused, where many would each fault in page by page.
    """
    sizes = [-(-count * np.dtype(dtype).itemsize // _LINE) * _LINE for count, dtype in members.values()]
    block = np.zeros(sum(sizes) + _LINE, np.uint8)
    offsets = accumulate(sizes, initial=-block.ctypes.data % _LINE)
    return kind(**{name: np.ndarray(*members[name], block, at) for name, at in zip(members, offsets, strict=False)})


class _Table:
    def __init__(self, arrays: Any) -> None:
        assert all(array.flags.c_contiguous for array in arrays)
        self.arrays = arrays
        self.words = np.array([(array.ctypes.data, array.size) for array in arrays], np.uintp)
        self.address = self.words.ctypes.data
        self.type = _type_of_table(arrays.__class__, *(array.dtype for array in arrays))


class _Span(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__("span")

    @property
    def key(self) -> Any:
        return self.dtype


class _Spans(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, members: dict[str, _Span]) -> None:
        self.members = members
        # numba hashes the key in every call, which is quick for a string.
        self._key = repr([(member, str(span.dtype)) for member, span in members.items()])
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self._key


@cache
def _type_of_table(kind: Any, *dtypes: np.dtype[Any]) -> _Spans:
    members = {name: _Span(from_dtype(dtype)) for name, dtype in zip(kind._fields, dtypes, strict=True)}
    return _Spans(kind.__name__, members)


class _SpanModel(_numba.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, span: _Span) -> None:
        super().__init__(manager, span, [("address", types.CPointer(span.dtype)), ("length", types.intp)])


class _Members(AttributeTemplate):  # type: ignore[misc]
    key = _Spans

    def generic_resolve(self, table: _Spans, name: str) -> _Span | None:
        return table.members.get(name)


def _unbox(table: _Spans, value: Any, unboxer: Any) -> Any:
    address = unboxer.pyapi.object_getattr_string(value, "address")
    pointer = unboxer.pyapi.long_as_voidptr(address)
    unboxer.pyapi.decref(address)
    return _numba.NativeValue(pointer)


def _member(context: Any, builder: Any, table: _Spans, pointer: Any, name: str) -> Any:
    first = builder.bitcast(pointer, context.get_value_type(table.members[name]).as_pointer())
    span = builder.load(builder.gep(first, [context.get_constant(types.intp, list(table.members).index(name))]))
    span.set_metadata("invariant.load", builder.module.add_metadata([]))
    return span


def _tail(_context: Any, span: _Span, _start: Any) -> Any:
    def build(_context: Any, builder: Any, _call: Any, arguments: Any) -> Any:
        length = builder.sub(builder.extract_value(arguments[0], 1), arguments[1])
        return builder.insert_value(builder.insert_value(arguments[0], _address(builder, arguments), 0), length, 1)

    return span(span, types.intp), build


def _address(builder: Any, arguments: Any) -> Any:
    return builder.gep(builder.extract_value(arguments[0], 0), [arguments[1]], inbounds=True)


def _get(_context: Any, builder: Any, call: Any, arguments: Any) -> Any:
    """A record is passed by its address."""
    address = _address(builder, arguments)
    return address if isinstance(call.return_type, types.Record) else builder.load(address)


def _set(_context: Any, builder: Any, _call: Any, arguments: Any) -> None:
    builder.store(arguments[2], _address(builder, arguments))


def _length(_context: Any, builder: Any, _call: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


def _register(operation: Any, typer: Any, build: Any, *rest: Any) -> None:
    _numba.type_callable(operation)(lambda _context: typer)
    _numba.lower_builtin(operation, _Span, *rest)(build)


def _type_get(span: Any, _index: Any) -> Any:
    return span.dtype(span, types.intp) if isinstance(span, _Span) else None


def _type_set(span: Any, _index: Any, _value: Any) -> Any:
    return types.none(span, types.intp, span.dtype) if isinstance(span, _Span) else None


def _type_length(span: Any) -> Any:
    return types.intp if isinstance(span, _Span) else None


_numba.register_model(_Span)(_SpanModel)
_numba.register_model(_Spans)(_numba.models.OpaqueModel)
_numba.typeof_impl.register(_Table)(lambda table, _context: table.type)
_numba.unbox(_Spans)(_unbox)
_numba.infer_getattr(_Members)
_numba.lower_getattr_generic(_Spans)(_member)
_register(operator.getitem, _type_get, _get, types.intp)
_register(operator.setitem, _type_set, _set, types.intp, types.Any)
_register(len, _type_length, _length)

#: A span from an index on.
tail = cast(Callable[[Arrays, int], Arrays], _numba.intrinsic(_tail))
