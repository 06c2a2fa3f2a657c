"""A run as one built-in function of Python's: check the inputs, run, and wrap the outputs.

In Python, those steps would cost several times what a small model does. `python_api.py` has the
tables that these routines read, and makes the function.
"""

import numpy as np

from graphrun.kernels.arena import header_of
from graphrun.kernels.language import (
    INT,
    INT32,
    Number,
    Pointer,
    Value,
    Variable,
    choice,
    loop,
    loop_while,
    when,
    where,
)
from graphrun.kernels.language.values import as_value
from graphrun.kernels.opcodes import OUTPUT_WORDS, Command, Header, Output, Register, Status
from graphrun.kernels.python_api import OTHER_INPUTS, UNFINISHED, Api
from graphrun.kernels.system import Routine, call_system, words_at

# An object's own fields follow the header that all have, which ends in the object's type.
_FIELDS = object.__basicsize__
_TYPE = -1
# The fields of NumPy's arrays. Those of a capsule start with its pointer.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400


def enter(table: Value, arguments: Value, _: Value) -> Value:
    """Be `enter(binding, feeds, results)`. See `python_api.native_function`."""
    api, (binding, feeds, results) = _Api(table), (words_at(arguments)[at] for at in range(3))
    binding_words = words_at(_fields(binding)[_DATA])
    registers = words_at(binding_words[0])
    command, status = Variable(Command.START), Variable(Status.DONE)
    with choice(_fields(feeds)[_TYPE].equals(api[Api.DICT_TYPE])) as (given, already_bound):
        with given:
            status.set(where(_bind(api, binding_words + 1, feeds, registers), 0, OTHER_INPUTS))
        with already_bound:
            command.set(api.call(Api.PyLong_AsSsize_t, feeds))
    with when(status.equals(Status.DONE)):
        thread = api.call(Api.PyEval_SaveThread)
        status.set(api.call(Api.RUN, registers.address, command))
        api.call(Api.PyEval_RestoreThread, thread)
    has_raised = Variable(0)
    with when(status.equals(Status.DONE)), loop(registers[Register.DETAIL]) as number:
        record = words_at(registers[Register.OUTPUTS]) + number * OUTPUT_WORDS
        with choice(record[Output.ALLOCATION].differs(0)) as (native, in_python):
            with native:
                _append_array(api, results, record, has_raised)
            with in_python:
                _append(api, results, api[Api.NONE], has_raised)
        with when(record[Output.ALLOCATION].equals(0) | (record[Output.GROWS] >= 0)):
            status.set(UNFINISHED)
    result = Variable(0)
    with when(has_raised.equals(0)):
        result.set(api.call(Api.PyLong_FromSsize_t, status))
    return result


def free_capsule(capsule: Value) -> Value:
    """Free the output that a capsule points at, when the last array that uses it goes."""
    _free(_fields(capsule)[0])
    return as_value(0)


ROUTINES = Routine(enter), Routine(free_capsule)


class _Api:
    """The table of Python's and NumPy's functions and objects."""

    def __init__(self, table: Value) -> None:
        self._words = words_at(_fields(table)[_DATA])

    def __getitem__(self, entry: Number) -> Value:
        return self._words[entry]

    def call(self, function: Api, *arguments: Number) -> Value:
        return call_system(self._words[function], *arguments)


def _fields(instance: Value) -> Pointer:
    return words_at(instance + _FIELDS)


def _int_field(instance: Value, field: int) -> Value:
    return (_fields(instance) + field).to(INT32)[0].to(INT)


def _bind(api: _Api, binding: Pointer, feeds: Value, registers: Pointer) -> Value:
    """Write the inputs into registers, and return whether all are as `binding` expects."""
    left, place = Variable(binding[0]), Variable(1)
    fits = Variable(api.call(Api.PyDict_Size, feeds).equals(left))
    with loop_while(lambda: fits & (left > 0)):
        name, dtype, rank, address = (binding[place + at] for at in range(4))
        array = api.call(Api.PyDict_GetItem, feeds, name)
        array = where(array.equals(0), api[Api.NONE], array)
        fits.set(_fields(array)[_TYPE].equals(api[Api.ARRAY_TYPE]))
        with when(fits):
            flags = _int_field(array, _FLAGS) & _CONTIGUOUS_AND_ALIGNED
            fits.set(_int_field(array, _RANK).equals(rank) & flags.equals(_CONTIGUOUS_AND_ALIGNED))
        with when(fits):
            with when((actual := _fields(array)[_DTYPE]).differs(dtype)):
                fits.set(api.call(Api.PyArray_EquivTypes, actual, dtype).to(np.dtype("u1")) > 0)
            registers[address] = _fields(array)[_DATA]
            with loop(rank) as axis:
                register, fixed = (binding[place + 4 + 2 * axis + at] for at in range(2))
                registers[register] = size = words_at(_fields(array)[_SHAPE])[axis]
                fits.set(fits & ((fixed < 0) | size.equals(fixed)))
        place += 4 + 2 * rank
        left += -1
    with when(fits), loop(place + 1, place + 1 + 2 * binding[place], 2) as pair:
        registers[binding[pair]] = binding[pair + 1]
    return fits.get()


def _append_array(api: _Api, results: Value, record: Pointer, has_raised: Variable) -> None:
    """Append an array that owns an output's memory. After an exception, only free that memory."""
    address, capsule, array = record[Output.ADDRESS], Variable(0), Variable(0)
    with when(has_raised.equals(0)):
        capsule.set(api.call(Api.PyCapsule_New, address, 0, api[Api.FREE_CAPSULE]))
    with choice(capsule.differs(0)) as (wrapped, lost):
        with wrapped:
            dtype = api[Api.DTYPES + record[Output.DTYPE]]
            api.call(Api.Py_IncRef, dtype)  # NumPy takes this reference, and later the capsule's.
            shape = record[Output.RANK], (record + Output.SIZES).address
            layout = dtype, *shape, 0, address, _WRITEABLE, 0
            array.set(api.call(Api.PyArray_NewFromDescr, api[Api.ARRAY_TYPE], *layout))
            with when(array.equals(0)):
                api.call(Api.Py_DecRef, capsule)
        with lost:
            _free(address)
    with choice(array.differs(0)) as (made, failed):
        with made:
            api.call(Api.PyArray_SetBaseObject, array, capsule)
            _append(api, results, array, has_raised)
            api.call(Api.Py_DecRef, array)
        with failed:
            has_raised.set(1)


def _append(api: _Api, results: Value, item: Value, has_raised: Variable) -> None:
    with when(has_raised.equals(0)):
        has_raised.set(api.call(Api.PyList_Append, results, item).to(INT32).to(INT))


def _free(buffer: Value) -> None:
    call_system(header_of(buffer)[Header.FREE], header_of(buffer)[Header.ALLOCATION])
