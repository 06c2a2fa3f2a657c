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
# In a binding, the words for each input, before those for its axes.
_INPUT_WORDS = 7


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
        result = _result(api, record, has_raised)
        with when(result.differs(0)):
            with when(has_raised.equals(0)):
                has_raised.set(api.call(Api.PyList_Append, results, result).to(INT32).to(INT))
            api.call(Api.Py_DecRef, result)
        has_raised.set(where(result.equals(0), 1, has_raised))
        # Python notes each new cache, and finds its own objects.
        is_new, is_cache = record[Output.ALLOCATION].differs(0), record[Output.GROWS] >= 0
        status.set(where(is_new.equals(is_cache), UNFINISHED, status))
    number_object = Variable(0)
    with when(has_raised.equals(0)):
        number_object.set(api.call(Api.PyLong_FromSsize_t, status))
    return number_object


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
        name, dtype, rank, address, grows, room, may_be_plain = (
            binding[place + at] for at in range(_INPUT_WORDS)
        )
        place += _INPUT_WORDS
        array = api.call(Api.PyDict_GetItem, feeds, name)
        fits.set(_is_array(api, array))
        with when(fits):
            fits.set(_int_field(array, _RANK).equals(rank))
            with when((actual := _fields(array)[_DTYPE]).differs(dtype)):
                is_same = api.call(Api.PyArray_EquivTypes, actual, dtype).to(np.dtype("u1")) > 0
                fits.set(fits & is_same)
        with when(fits):
            registers[address] = _fields(array)[_DATA]
            with loop(rank) as axis:
                register, fixed = (binding[place + 2 * axis + at] for at in range(2))
                registers[register] = size = _axes(array, _SHAPE)[axis]
                fits.set(fits & ((fixed < 0) | size.equals(fixed)))
            with choice(grows < 0) as (plain, cache):
                with plain:
                    fits.set(fits & _is_dense(array))
                with cache:
                    registers[room] = capacity = _capacity(api, array, grows)
                    fits.set(fits & ((capacity > 0) | (may_be_plain > 0) & _is_dense(array)))
        place += 2 * rank
        left += -1
    with when(fits), loop(place + 1, place + 1 + 2 * binding[place], 2) as pair:
        registers[binding[pair]] = binding[pair + 1]
    return fits.get()


def _is_array(api: _Api, instance: Value) -> Value:
    """Whether an object, which may be null, is an ndarray and no subclass."""
    return _fields(where(instance.equals(0), api[Api.NONE], instance))[_TYPE].equals(
        api[Api.ARRAY_TYPE]
    )


def _is_dense(array: Value) -> Value:
    return (_int_field(array, _FLAGS) & _CONTIGUOUS_AND_ALIGNED).equals(_CONTIGUOUS_AND_ALIGNED)


def _axes(array: Value, field: int) -> Pointer:
    return words_at(_fields(array)[field])


def _capacity(api: _Api, array: Value, grows: Value) -> Value:
    """If an array is a cache that grows on that axis, or its first rows, return its rows, or 0."""
    base, capacity = _fields(array)[_BASE], Variable(0)
    whole = where(_is_array(api, base), base, array)
    capsule, rank = _fields(whole)[_BASE], _int_field(array, _RANK)
    is_alike = (
        api.call(Api.PyCapsule_IsValid, capsule, api[Api.CAPSULE_NAME]).to(INT32).differs(0)
        & _is_dense(whole)
        & _int_field(whole, _RANK).equals(rank)
        & _fields(whole)[_DATA].equals(_fields(array)[_DATA])
        & _fields(whole)[_DTYPE].equals(_fields(array)[_DTYPE])
    )
    with when(is_alike), when(header_of(_fields(whole)[_DATA])[Header.GROWS].equals(grows)):
        capacity.set(_axes(whole, _SHAPE)[grows])
        with loop(rank) as axis:
            size, stride = (_axes(array, field)[axis] for field in (_SHAPE, _STRIDES))
            is_whole = axis.equals(grows) | size.equals(_axes(whole, _SHAPE)[axis])
            is_in_step = (size <= 1) | stride.equals(_axes(whole, _STRIDES)[axis])
            capacity.set(where(is_whole & is_in_step, capacity, 0))
    return capacity.get()


def _result(api: _Api, record: Pointer, has_raised: Value) -> Value:
    """Return a new reference to an output, to None if it lies in a Python object, or else null.

    After an exception, this only frees the output's memory.
    """
    address, grows, rows = (record[each] for each in (Output.ADDRESS, Output.GROWS, Output.ROWS))
    result = Variable(0)
    with choice(record[Output.ALLOCATION].differs(0)) as (new, known):
        with new:
            capsule = Variable(0)
            with when(has_raised.equals(0)):
                name, destructor = api[Api.CAPSULE_NAME], api[Api.FREE_CAPSULE]
                capsule.set(api.call(Api.PyCapsule_New, address, name, destructor))
            with when(capsule.equals(0)):
                _free(address)
            result.set(_new_array(api, record, 0, where(rows < 0, _WRITEABLE, 0), capsule))
            with when(result.differs(0)):
                header_of(address)[Header.ARRAY] = result
        with known:
            result.set(api[Api.NONE])
            with when(rows >= 0):
                result.set(header_of(address)[Header.ARRAY])
            api.call(Api.Py_IncRef, result)
    with when((rows >= 0) & result.differs(0) & has_raised.equals(0)):
        record[Output.SIZES + grows] = rows
        result.set(_new_array(api, record, _fields(result)[_STRIDES], 0, result))
    return result.get()


def _new_array(api: _Api, record: Pointer, strides: Number, flags: Number, base: Value) -> Value:
    """Return an array of a record's memory, or null. It takes the reference to `base`, if any."""
    array = Variable(0)
    with when(base.differs(0)):
        dtype = api[Api.DTYPES + record[Output.DTYPE]]
        api.call(Api.Py_IncRef, dtype)  # NumPy takes this reference too.
        shape = record[Output.RANK], (record + Output.SIZES).address
        layout = dtype, *shape, strides, record[Output.ADDRESS], flags, 0
        array.set(api.call(Api.PyArray_NewFromDescr, api[Api.ARRAY_TYPE], *layout))
        with choice(array.differs(0)) as (made, failed):
            with made:
                api.call(Api.PyArray_SetBaseObject, array, base)
            with failed:
                api.call(Api.Py_DecRef, base)
    return array.get()


def _free(buffer: Value) -> None:
    call_system(header_of(buffer)[Header.FREE], header_of(buffer)[Header.ALLOCATION])
