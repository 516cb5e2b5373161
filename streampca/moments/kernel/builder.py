"""Loops, addresses and vectors on top of llvmlite's builder, so that the kernel reads like code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

#: An LLVM value, or a Python number that stands for an index.
Value = Any
BYTE, INT32, INDEX, DOUBLE = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()


def type_of(dtype: np.dtype) -> Any:
    floats = {2: ir.HalfType(), 4: ir.FloatType(), 8: DOUBLE}
    return floats[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _index(value: Value) -> Value:
    return INDEX(value) if isinstance(value, int) else value


class Builder(ir.IRBuilder):
    """Writes the body of one function."""

    @classmethod
    def of_function(cls, module: Any, name: str, result: Any, arguments: list[Any]) -> "Builder":
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        return cls(function.append_basic_block())

    def variable(self, initial: Value) -> Value:
        """A place for a value that changes. The compiler keeps it in a register."""
        with self.goto_entry_block():
            self.position_at_start(self.block)
            place = self.alloca(initial.type)
        self.store(initial, place)
        return place

    @contextmanager
    def each(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """As `for index in range(start, stop, step)`."""
        counter = self.variable(_index(start))
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index = self.load(counter)
        self.cbranch(self.is_less(index, stop), body, end)
        self.position_at_end(body)
        yield index
        self.store(self.plus(index, step), counter)
        self.branch(test)
        self.position_at_end(end)

    def plus(self, first: Value, second: Value) -> Value:
        return self.add(_index(first), _index(second))

    def minus(self, first: Value, second: Value) -> Value:
        return self.sub(_index(first), _index(second))

    def times(self, first: Value, second: Value) -> Value:
        return self.mul(_index(first), _index(second))

    def is_less(self, first: Value, second: Value) -> Value:
        return self.icmp_signed("<", _index(first), _index(second))

    def least(self, first: Value, second: Value) -> Value:
        return self.select(self.is_less(first, second), _index(first), _index(second))

    def at(self, pointer: Value, *offsets: Value) -> Value:
        """The address that lies some items on."""
        for offset in offsets:
            pointer = self.gep(pointer, [_index(offset)])
        return pointer

    def bytes_on(self, pointer: Value, offset: Value) -> Value:
        return self.bitcast(self.at(self.bitcast(pointer, BYTE.as_pointer()), offset), pointer.type)

    def read(self, address: Value, lanes: int) -> Value:
        """A vector, from an address that need not be aligned."""
        vector = ir.VectorType(address.type.pointee, lanes)
        return self.load(self.bitcast(address, vector.as_pointer()), align=1)

    def gather(self, address: Value, stride: Value, lanes: int) -> Value:
        """A vector of values that lie `stride` bytes apart."""
        vector = ir.VectorType(address.type.pointee, lanes)(None)
        for lane in range(lanes):
            one = self.load(self.bytes_on(address, self.times(lane, stride)), align=1)
            vector = self.insert_element(vector, one, INT32(lane))
        return vector

    def write(self, vector: Value, address: Value) -> None:
        self.store(vector, self.bitcast(address, vector.type.as_pointer()), align=1)

    def add_in_float64(self, vector: Value, address: Value) -> None:
        self.write(self.fadd(self.read(address, vector.type.count), self.widened(vector)), address)

    def widened(self, vector: Value) -> Value:
        wide = ir.VectorType(DOUBLE, vector.type.count)
        return vector if vector.type == wide else self.fpext(vector, wide)

    def shuffled(self, vector: Value, picks: list[int]) -> Value:
        """Some lanes of a vector. A pick past its last lane gives zero."""
        mask = ir.VectorType(INT32, len(picks))([min(pick, vector.type.count) for pick in picks])
        return self.shuffle_vector(vector, vector.type(None), mask)

    def repeated(self, address: Value, lanes: int) -> Value:
        """A vector with one value in every lane."""
        return self.shuffled(self.read(address, 1), [0] * lanes)

    def multiply_add(self, first: Value, second: Value, third: Value) -> Value:
        """`first·second + third`, rounded once."""
        vector = first.type
        name = f"llvm.fma.v{vector.count}{vector.element.intrinsic_name}"
        return self._intrinsic(name, vector, [first, second, third])

    def prefetch(self, address: Value) -> None:
        """Ask for a line to be brought into cache. It reads nothing, so any address will do."""
        to_read, keep_near, is_data = INT32(0), INT32(3), INT32(1)
        arguments = [self.bitcast(address, BYTE.as_pointer()), to_read, keep_near, is_data]
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), arguments)

    def _intrinsic(self, name: str, result: Any, arguments: list[Value]) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)
