"""The machine that programs run on, as its hosts see it: a loaded model, or a library's C code.

An instruction is a 32-bit word that holds its opcode and its length, and then a word for each
operand. Every operand is a register's number. Constants have registers too. Registers, and all
other words here, have 64 bits.

A host fills the registers from `CODE` on, and those of the inputs. Then it calls
`machine.run_program(registers, Command.START)`, and reads the outputs' records or an error.
"""

from enum import IntEnum

LENGTH_SHIFT = 8
# With less work than this, in cycles, waking another core costs more than it gives.
WORTH_SHARING = 24_000
ENDLESS = 1 << 62


class Opcode(IntEnum):
    ADD = 0  # result, a, b
    MULTIPLY = 1  # result, a, b. An overflow counts as a guard that fails.
    DIVIDE = 2  # result, a, b. It rounds down, and fails unless b is positive.
    LEAST = 3  # result, a, b
    GREATEST = 4  # result, a, b
    LOAD = 5  # result, address, bytes. It extends the sign.
    STORE = 6  # address, value, bytes
    OTHERWISE = 7  # target, to which the guards that follow jump if they fail
    WITHIN = 8  # A guard: value, low, high
    UNLIKE = 9  # A guard: a, b
    JUMP = 10  # target
    ALLOCATE = 11  # result, bytes. The buffer has one reference.
    ALLOCATE_OUTPUT = 12  # result, bytes, growing axis or -1. This buffer can outlive the run.
    RETAIN = 13  # owner: a buffer's address, or else not positive and ignored
    RELEASE = 14  # owner
    LAUNCH = 15  # kernel, tasks, cycles, and the kernel's arguments
    OUTPUT = 16  # number, owner, address, bytes, dtype, and the sizes. It fills a record.
    RETURN = 17  # the number of outputs
    FAIL = 18  # condition, status. Unless the condition is 0, the run ends.
    REQUEST = 19  # condition, status. Unless the condition is 0, Python takes a turn.
    MISSING = 20  # position. It follows the last block that is tried there.
    # These two are for growing caches. See `_Machine`. The bytes are those of one row.
    EXTEND = 21  # address, owner, past, its rows, its capacity, rows, capacity, runs, bytes, axis
    OUTPUT_CACHE = 22  # number, owner, address, rows, dtype, and the sizes of the whole buffer


class Register(IntEnum):
    """The registers that every program has. Programs call them `$next` and so on."""

    NEXT = 0  # The instruction to go on from.
    ENTRY = 1  # The instruction to start from.
    OTHERWISE = 2
    DETAIL = 3  # See `Status`.
    FUEL = 4  # The cycles until the next pause.
    ALLOWANCE = 5  # The bytes that may still be allocated.
    GAPS = 6  # This and the next two start the lists of `arena.py`.
    CHUNKS = 7
    NEW_OUTPUTS = 8
    ARGUMENTS = 9  # The first of the registers that hold a launch's arguments.
    SCRATCH = 10  # The address of the threads' working memory.
    SCRATCH_BYTES = 11  # For each thread.
    HAS_SHARED = 12  # Whether this run has used the pool.
    TRAPPED = 13  # A kernel sets it when it traps, and then the next five.
    CAUSE = 14  # The address of the trap's message, which ends in a zero byte.
    CAUSE_0, CAUSE_1, CAUSE_2, CAUSE_3 = 15, 16, 17, 18  # The numbers in that message.
    # The host sets the rest.
    CODE = 19  # The address of the instructions.
    SYSTEM = 20  # The address of the table of `SystemFunction`.
    THREADS = 21
    POOL = 22  # The address of `pool_bytes(threads)` that start as zeros, for all workspaces.
    OUTPUTS = 23  # The address of a record for each output.
    MEMORY_LIMIT = 24
    FUEL_PER_TURN = 25


# The host puts fresh bits in these for each run, if the program names them.
RANDOM_REGISTERS = "$random:0", "$random:1", "$random:2", "$random:3"


class Command(IntEnum):
    START = 0
    RESUME = 1  # Go on after a pause or a request.
    FREE_ARENA = 2  # Give back all the memory that these registers hold.
    STOP_THREADS = 3  # Join the pool's threads. No run may be using it.


class Status(IntEnum):
    """Why the machine has returned. A program's errors and requests are numbered on from these."""

    DONE = 0  # The detail is the number of outputs.
    OUT_OF_MEMORY = 1  # The host could not allocate the detail, in bytes.
    OVER_LIMIT = 2  # The run needs the detail, in bytes, at one time.
    NO_BLOCK = 3  # No block's guards hold at the position that is the detail.
    TRAPPED = 4  # A kernel trapped, and no instruction looked.
    PAUSED = 5  # The fuel has run out, at the instruction that is the detail.
    DROP = 6  # The detail is the owner of a Python object that nothing needs any more.


class SystemFunction(IntEnum):
    """The functions that a host supplies. They take words, in the system's calling convention."""

    ALLOCATE = 0  # malloc
    FREE = 1
    COPY = 2  # memcpy
    ADVISE = 3  # Linux's madvise, or 0.
    YIELD = 4
    PROCESS_ID = 5
    START_THREAD = 6  # (function, argument). It gives a handle, or -1.
    JOIN_THREAD = 7  # (handle)
    NEW_LOCK = 8  # It gives a semaphore whose count is 1, or 0.
    ACQUIRE = 9  # (lock, 1)
    RELEASE = 10  # (lock)
    FREE_LOCK = 11  # (lock)
    FORGET_PAGES = 12  # (start, bytes) unmaps a constant's pages until they are read, or is 0.
    WORKER = 13  # `scheduler.serve`


class Output(IntEnum):
    """The words of an output's record. A plain output is dense, and shares memory with nothing."""

    ADDRESS = 0
    ALLOCATION = 1  # What the caller must free. It is 0 if the output lies in a Python object.
    OWNER = 2  # That object's key.
    GROWS = 3  # The axis along which it continues an input, or -1.
    DTYPE = 4  # ONNX's number, or 0 if the Python object itself is the output.
    ROWS = 5  # For an extended cache, how far along that axis the output goes. Otherwise -1.
    RANK = 6
    SIZES = 7


OUTPUT_WORDS = Output.SIZES + 64

# In an error's message, these bytes stand for the next number as an integer, for the next as a
# float64, and for the message of the kernel that trapped.
INTEGER_MARK, FLOAT_MARK, CAUSE_MARK = "\x01", "\x02", "\x03"


class Header(IntEnum):
    """The words in the cache line before a buffer."""

    REFERENCES = 0
    BYTES = 1  # With the header's own.
    KIND = 2
    NEXT = 3  # The next header in a list.
    ALLOCATION = 4  # What the host's ALLOCATE gave.
    FREE = 5  # The function that takes it back.
    GROWS = 6
    CLAIMED = 7  # The rows of a growing cache that have been handed out.
    ARRAY = NEXT  # Once it is returned, a growing cache has its NumPy array here.


class BufferKind(IntEnum):
    PLAIN = 0
    OBJECT = 1  # It stands for a Python object.
    OUTPUT = 2
    RETURNED = 3  # An output that is in a record.


HEADER_BYTES = 64
HUGE_PAGE = 2 << 20
POOL_BYTES, WORKER_BYTES = 512, 256


def pool_bytes(threads: int) -> int:
    """Return the size of the memory that a pool's threads share."""
    return POOL_BYTES + threads * WORKER_BYTES
