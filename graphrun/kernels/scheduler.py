"""Shares a launch's tasks among threads.

Each thread starts on its own run of tasks, so that from one launch to the next it tends to meet
the same rows. Then it helps the others. The caller never waits for a worker that has not joined.
"""

from graphrun.kernels.language import (
    INT,
    Pointer,
    Value,
    Variable,
    choice,
    larger,
    loop,
    loop_while,
    smaller,
    when,
    where,
)
from graphrun.kernels.language.special import call, call_system, pause
from graphrun.kernels.opcodes import (
    CURSORS,
    FAULT,
    HELPING,
    ISSUED,
    KERNEL,
    LINE,
    RUNNING,
    SCRATCH,
    SCRATCH_BYTES,
    TASKS,
    THREADS,
    TICKET,
    WORDS,
    YIELD,
    Register,
)

_CLOSED = 0
# About a third of a millisecond, which bridges most of Python's turns within a run.
_SPINS_BEFORE_SLEEP = 12_000
_SPINS_BEFORE_YIELD = 1024
_CLAIMS_PER_THREAD = 32


def run_tasks(
    kernel: Value,
    tasks: Value,
    words: Pointer,
    registers: Pointer,
    threads: Value,
    board: Pointer,
) -> None:
    """Run all of a launch's tasks, on the caller's thread and, if `threads` > 1, the workers'."""
    fault, scratch = registers + Register.TRAPPED, registers[Register.SCRATCH]
    with choice(threads > 1) as (together, alone):
        with together:
            board[KERNEL], board[TASKS], board[WORDS] = kernel, tasks, words.address
            board[FAULT], board[THREADS] = fault.address, threads
            board[SCRATCH], board[SCRATCH_BYTES] = scratch, registers[Register.SCRATCH_BYTES]
            _share(board, tasks, threads)
        with alone, loop(tasks) as task:
            call(kernel, words, fault, task, Pointer.at(scratch, INT))


def help_until_idle(_: Pointer, __: Pointer, thread: Value, board: Pointer) -> None:
    """Join each launch on a worker's thread, and return after a while with none."""
    served, spins, waited = Variable(_CLOSED), Variable(0), Variable(0)
    with loop_while(lambda: spins < _SPINS_BEFORE_SLEEP):
        ticket = (board + TICKET).atomic_read()
        with choice(ticket.differs(_CLOSED) & ticket.differs(served)) as (work, wait):
            with work:
                (board + HELPING).atomic("add", 1)
                # The launch may have closed meanwhile. From here on, the caller waits for us.
                with when((board + TICKET).atomic_read().equals(ticket)):
                    _take_tasks(board, thread)
                (board + HELPING).atomic("add", -1)
                served.set(ticket)
                spins.set(0)
                waited.set(0)
            with wait:
                _wait(board, waited)
                spins += where((board + RUNNING).atomic_read() > 0, 0, 1)


def _share(board: Pointer, tasks: Value, threads: Value) -> None:
    """Publish a launch, take part in it, and wait for the workers that joined."""
    with loop(threads) as thread:
        board[CURSORS + thread * LINE] = tasks * thread // threads
    board[ISSUED] += 1
    (board + TICKET).atomic("xchg", board[ISSUED])
    _take_tasks(board, Variable(0))
    (board + TICKET).atomic("xchg", _CLOSED)
    waited = Variable(0)
    with loop_while(lambda: (board + HELPING).atomic_read() > 0):
        _wait(board, waited)


def _wait(board: Pointer, waited: Variable) -> None:
    """Spin once, and now and then yield: the thread that is waited for may need this CPU."""
    pause()
    waited += 1
    with when((waited % _SPINS_BEFORE_YIELD).equals(0)):
        call_system(board[YIELD])


def _take_tasks(board: Pointer, thread: Value) -> None:
    """Run this thread's share of the tasks, and then steal from the others'."""
    words, fault = Pointer.at(board[WORDS], INT), Pointer.at(board[FAULT], INT)
    scratch = Pointer.at(board[SCRATCH] + thread * board[SCRATCH_BYTES], INT)
    kernel, tasks, threads = board[KERNEL], board[TASKS], board[THREADS]
    claim = larger(1, tasks // (threads * _CLAIMS_PER_THREAD))
    with loop(threads) as turn:
        owner = (thread + turn) % threads
        cursor, stop = board + (CURSORS + owner * LINE), tasks * (owner + 1) // threads
        first = Variable(cursor.atomic("add", claim))
        with loop_while(lambda: first < stop):
            with loop(first.get(), smaller(first + claim, stop)) as task:
                call(kernel, words, fault, task, scratch)
            first.set(cursor.atomic("add", claim))
