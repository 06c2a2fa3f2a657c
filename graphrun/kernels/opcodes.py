"""The machine that programs run on: its instructions, its first registers, and its requests.

An instruction is a word that holds its opcode and its length, and then a word for each operand.
Every operand is a register's number. Constants have registers too.
"""

from enum import IntEnum

LENGTH_SHIFT = 8
# With less work than this, in cycles, waking another core costs more than it gives.
WORTH_SHARING = 24_000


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
    RETAIN = 12  # owner: a buffer's address, or else not positive and ignored
    RELEASE = 13  # owner
    LAUNCH = 14  # kernel, tasks, cycles, and the kernel's arguments
    REQUEST = 15  # condition, request. Unless the condition is 0, Python takes a turn.


class Register(IntEnum):
    """The registers that every program has."""

    NEXT = 0  # The instruction to go on from.
    REQUEST = 1
    DETAIL = 2
    FUEL = 3  # The cycles until the next pause.
    ALLOWANCE = 4  # The bytes that may still be allocated.
    GAP_COUNT = 5
    GAPS = 6  # The address of the arena's gaps: a start and a stop each, in rising order.
    ARGUMENTS = 7  # The address of room for a launch's arguments.
    SCRATCH = 8  # The address of the threads' working memory.
    SCRATCH_BYTES = 9  # For each thread.
    OTHERWISE = 10
    TRAPPED = 11  # A kernel sets it when it traps, and then the next five.
    CAUSE = 12  # The address of the trap's message, which ends in a zero byte.
    CAUSE_0, CAUSE_1, CAUSE_2, CAUSE_3 = 13, 14, 15, 16  # The numbers in that message.


class MachineRequest(IntEnum):
    """What the machine itself asks for. A program's own requests are numbered on from these."""

    PAUSE = 0  # The fuel has run out, at the instruction that is the detail.
    GROW = 1  # No gap, or no allowance, has room for so many bytes.
    DROP = 2  # This owner stood for a Python object, which nothing needs any more.
    WAKE = 3  # A launch is worth sharing, and the number of threads was given as 0.


# In an error's message, these bytes stand for the next number as an integer, for the next as a
# float64, and for the message of the kernel that trapped.
INTEGER_MARK, FLOAT_MARK, CAUSE_MARK = "\x01\x02\x03"

# The cache line before a buffer holds these words.
HEADER_BYTES = 64
REFERENCES, BYTES, IS_OBJECT = range(3)

# The board is the memory that a pool's threads share.
# What is written at different times has a cache line of its own.
LINE = 16
TICKET, KERNEL, TASKS, WORDS, FAULT, SCRATCH, SCRATCH_BYTES, THREADS, YIELD = range(9)
HELPING, ISSUED, RUNNING, CURSORS = LINE, 2 * LINE, 3 * LINE, 4 * LINE
