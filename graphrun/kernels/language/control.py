"""Loops and branches that run in the kernel. Python's `for` and `if` run as it is written."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from graphrun.kernels.language.emitter import emit
from graphrun.kernels.language.values import Number, Value, Variable, as_value

Case = TypeVar("Case", bound=int)


@contextmanager
def loop(first: Number, stop: Number | None = None, step: Number = 1) -> Iterator[Value]:
    """Emit a loop like `for index in range(...)`, with a positive step."""
    start, stop = (0, first) if stop is None else (first, stop)
    index = Variable(start)
    with loop_while(lambda: index < stop):
        yield index.get()
        index += step


@contextmanager
def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a `while` loop."""
    builder = emit()
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(end)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit an `if` with no `else`."""
    with choice(condition) as (then, otherwise):
        with then:
            yield
        with otherwise:
            pass


@contextmanager
def choice(condition: Value) -> Iterator[tuple[AbstractContextManager[None], ...]]:
    """Emit an `if` with an `else`. It gives two blocks, and both must be entered."""
    builder = emit()
    then, otherwise, end = (builder.append_basic_block() for _ in range(3))
    builder.cbranch(condition.ir, then, otherwise)

    @contextmanager
    def branch(block: object) -> Iterator[None]:
        builder.position_at_end(block)
        yield
        builder.branch(end)

    yield branch(then), branch(otherwise)
    builder.position_at_end(end)


def cases(selector: Value, numbers: Iterable[Case]) -> Iterator[Case]:
    """Emit a `switch`. The body of `for number in cases(...)` is emitted for each number."""
    builder = emit()
    end = builder.append_basic_block()
    switch = builder.switch(selector.ir, end)
    for number in numbers:
        block = builder.append_basic_block()
        switch.add_case(as_value(number, selector.dtype).ir, block)
        builder.position_at_end(block)
        yield number
        builder.branch(end)
    builder.position_at_end(end)
