"""Typed pointers and records for Numba, with no bounds checks and no reference counts.

A pointer has `p + n`, `p[i]` and `p[i] = x`. Whatever its elements are stored as, they are read and
written as float32, and indices as int64. A record is a row of 64-bit words that are read by name,
and `record[i]` is a later row.

An intrinsic is called with its arguments' types. It returns its signature, and an `emit` function
that is handed their values.
"""

import operator
from collections.abc import Mapping

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
)

from batchline_kernels.cpu.elements import FLOAT, INDICES, STORAGE, WORD, narrow, widen


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        self.value_type = types.int64 if element in INDICES else types.float32
        super().__init__(name=f"pointer_to_{element}")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager, pointer):
        super().__init__(manager, pointer, STORAGE[pointer.element].as_pointer())


def declare_operator(python_operator, owner, signature_for):
    """Give Numba the type of an operator on an `owner`. An overload would be compiled."""

    @infer_global(python_operator)
    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, operands, _):
            return signature_for(*operands) if isinstance(operands[0], owner) else None


declare_operator(operator.add, Pointer, lambda p, _: p(p, types.intp))
declare_operator(operator.getitem, Pointer, lambda p, _: p.value_type(p, types.intp))
declare_operator(operator.setitem, Pointer, lambda p, *_: types.none(p, types.intp, p.value_type))


@lower_builtin(operator.add, Pointer, types.intp)
def _advance(context, builder, signature, arguments):
    pointer, count = arguments
    return builder.gep(pointer, [count])


@lower_builtin(operator.getitem, Pointer, types.intp)
def _read(context, builder, signature, arguments):
    pointer, index = arguments
    element = signature.args[0].element
    raw = builder.load(builder.gep(pointer, [index]))
    return builder.sext(raw, WORD) if element in INDICES else widen(builder, element, raw)


@lower_builtin(operator.setitem, Pointer, types.intp, types.Number)
def _write(context, builder, signature, arguments):
    pointer, index, value = arguments
    element = signature.args[0].element
    if element in INDICES:
        raw = builder.trunc(value, STORAGE[element])
    else:
        raw = narrow(builder, element, value)
    builder.store(raw, builder.gep(pointer, [index]))
    return context.get_dummy_value()


@intrinsic(prefer_literal=True)
def view(_, pointer, element):
    """Return the same address as a pointer to another type of element."""
    viewed = Pointer(element.literal_value)

    def emit(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(viewed))

    return viewed(pointer, element), emit


@intrinsic
def is_given(_, pointer):
    """Return False for the null pointer that stands for an absent tensor."""

    def emit(context, builder, signature, arguments):
        (address,) = arguments
        return builder.icmp_unsigned("!=", address, address.type(None))

    return types.boolean(pointer), emit


class Record(types.Type):  # type: ignore[misc]
    """Named fields, each an int64, a float32 stored as a float64, a `Pointer` or a `Record`."""

    def __init__(self, name: str, fields: Mapping[str, types.Type]) -> None:
        self.fields = dict(fields)
        super().__init__(name=name)


@register_model(Record)
class _RecordModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager, record):
        super().__init__(manager, record, WORD.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = Record

    def generic_resolve(self, record, name):
        return record.fields.get(name)


@lower_getattr_generic(Record)
def _read_field(context, builder, record, words, name):
    word = builder.load(builder.gep(words, [WORD(list(record.fields).index(name))]))
    # No kernel writes to a record, so LLVM may move the load out of loops.
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    field = record.fields[name]
    if field == types.int64:
        return word
    if field == types.float32:
        return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), FLOAT)
    return builder.inttoptr(word, context.get_value_type(field))


declare_operator(operator.getitem, Record, lambda record, _: record(record, types.intp))


@lower_builtin(operator.getitem, Record, types.intp)
def _later_row(context, builder, signature, arguments):
    words, row = arguments
    return builder.gep(words, [builder.mul(row, WORD(len(signature.args[0].fields)))])
