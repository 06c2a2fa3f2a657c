"""The thread pool, which shares out a launch's tasks.

Each thread starts on its own run of tasks, so that from one launch to the next it tends to meet
the same rows. Then it helps the others. The caller never waits for a worker that has not joined.
Workers start at the first launch that is worth sharing, spin between launches, and then sleep.
"""

from graphrun.kernels.language import (
    INT,
    INT32,
    Number,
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
from graphrun.kernels.language.special import call, pause
from graphrun.kernels.language.values import as_value
from graphrun.kernels.opcodes import POOL_BYTES, WORKER_BYTES, Register, SystemFunction
from graphrun.kernels.system import call_system, words_at

# The words of a pool's memory. What is written at different times has a cache line of its own.
_LINE = 16
_TICKET, _KERNEL, _TASKS, _WORDS, _FAULT, _SCRATCH, _SCRATCH_BYTES, _THREADS = range(8)
_HELPING, ISSUED = _LINE, 2 * _LINE
# The first two hold a process's id, so that a forked child finds the pool free and not started.
_CLAIMED_IN, _STARTED_IN, _SYSTEM = range(3 * _LINE, 3 * _LINE + 3)
# Then each thread has these.
_CURSOR = 0
_POOL, _NUMBER, _LOCK, _HANDLE, _IS_ASLEEP = range(_LINE, _LINE + 5)

_CLOSED, _STOP = 0, -1
# About a third of a millisecond, which bridges most of Python's turns within a run.
_SPINS_BEFORE_SLEEP = 12_000
_SPINS_BEFORE_YIELD = 1024
_CLAIMS_PER_THREAD = 32


class ThreadPool:
    """Emits the caller's side of the pool. While one run has claimed it, others run alone."""

    def __init__(self, registers: Pointer) -> None:
        self._registers, self._system = registers, words_at(registers[Register.SYSTEM])
        self._pool, self._threads = words_at(registers[Register.POOL]), registers[Register.THREADS]
        self._process, self._is_claimed = Variable(0), Variable(0)

    def run_tasks(self, kernel: Value, tasks: Value, words: Pointer, is_large: Value) -> None:
        """Run all of a launch's tasks. If it `is_large`, the workers help."""
        pool, registers = self._pool, self._registers
        fault, scratch = registers + Register.TRAPPED, registers[Register.SCRATCH]
        is_wanted = is_large & (tasks > 1) & (self._threads > 1)
        with when(is_wanted & self._is_claimed.equals(0)):
            self._claim()
        with choice(is_wanted & self._is_claimed.differs(0)) as (together, alone):
            with together:
                pool[_KERNEL], pool[_TASKS], pool[_WORDS] = kernel, tasks, words.address
                pool[_FAULT], pool[_SCRATCH] = fault.address, scratch
                pool[_SCRATCH_BYTES] = registers[Register.SCRATCH_BYTES]
                self._share(tasks)
            with alone, loop(tasks) as task:
                call(kernel, words, fault, task, words_at(scratch))

    def release(self) -> None:
        """Let other runs have the pool, if this one has claimed it."""
        with when(self._is_claimed.differs(0)):
            (self._pool + _CLAIMED_IN).atomic("xchg", 0)

    def stop(self) -> None:
        """End the workers, if this process has started them, and wait until they are gone."""
        with when(self._threads > 1), when(self._pool[_STARTED_IN].equals(self._process_id())):
            (self._pool + _TICKET).atomic("xchg", _STOP)
            self._wake()
            with loop(1, self._threads) as number:
                worker = _worker(self._pool, number)
                with when(worker[_HANDLE].to(INT32).differs(-1)):
                    self._call(SystemFunction.JOIN_THREAD, worker[_HANDLE])
                with when(worker[_LOCK].differs(0)):
                    self._call(SystemFunction.RELEASE, worker[_LOCK])
                    self._call(SystemFunction.FREE_LOCK, worker[_LOCK])
            self._pool[_STARTED_IN] = 0

    def _call(self, function: SystemFunction, *arguments: Number) -> Value:
        return call_system(self._system[function], *arguments)

    def _process_id(self) -> Value:
        return self._call(SystemFunction.PROCESS_ID).to(INT32).to(INT)

    def _claim(self) -> None:
        with when(self._process.equals(0)):
            self._process.set(self._process_id())
        with when((self._pool + _CLAIMED_IN).atomic("xchg", self._process).differs(self._process)):
            self._is_claimed.set(1)
            self._registers[Register.HAS_SHARED] = 1
            with when(self._pool[_STARTED_IN].differs(self._process)):
                self._start()

    def _start(self) -> None:
        """Start the workers. If the system allows no more, the others take over their tasks."""
        pool = self._pool
        pool[_TICKET], pool[_HELPING], pool[_THREADS] = _CLOSED, 0, self._threads
        pool[_STARTED_IN], pool[_SYSTEM] = self._process, self._system.address
        with loop(1, self._threads) as number:
            worker, lock = _worker(pool, number), self._call(SystemFunction.NEW_LOCK)
            worker[_POOL], worker[_NUMBER], worker[_LOCK] = pool.address, number, lock
            worker[_HANDLE], worker[_IS_ASLEEP] = -1, 0
            with when(lock.differs(0)):
                self._call(SystemFunction.ACQUIRE, lock, 1)
                routine = self._system[SystemFunction.WORKER]
                worker[_HANDLE] = self._call(SystemFunction.START_THREAD, routine, worker.address)

    def _wake(self) -> None:
        with loop(1, self._threads) as number:
            worker = _worker(self._pool, number)
            is_asleep = worker + _IS_ASLEEP
            with when(is_asleep.atomic_read() > 0), when(is_asleep.atomic("xchg", 0) > 0):
                self._call(SystemFunction.RELEASE, worker[_LOCK])

    def _share(self, tasks: Value) -> None:
        """Publish a launch, take part in it, and wait for the workers that joined."""
        pool = self._pool
        with loop(self._threads) as number:
            _worker(pool, number)[_CURSOR] = tasks * number // self._threads
        pool[ISSUED] += 1
        (pool + _TICKET).atomic("xchg", pool[ISSUED])
        self._wake()
        _take_tasks(pool, as_value(0))
        (pool + _TICKET).atomic("xchg", _CLOSED)
        waited = Variable(0)
        with loop_while(lambda: (pool + _HELPING).atomic_read() > 0):
            _wait(self._system, waited)


def serve(address: Value) -> Value:
    """Run a worker's thread: join each launch, and sleep after a while with none."""
    worker = words_at(address)
    pool = words_at(worker[_POOL])
    system, ticket = words_at(pool[_SYSTEM]), Variable(_CLOSED)
    served, spins, waited = Variable(_CLOSED), Variable(0), Variable(0)
    with loop_while(lambda: ticket.differs(_STOP)):
        ticket.set((pool + _TICKET).atomic_read())
        with choice((ticket > _CLOSED) & ticket.differs(served)) as (work, wait):
            with work:
                (pool + _HELPING).atomic("add", 1)
                # The launch may have closed meanwhile. From here on, the caller waits for us.
                with when((pool + _TICKET).atomic_read().equals(ticket)):
                    _take_tasks(pool, worker[_NUMBER])
                (pool + _HELPING).atomic("add", -1)
                served.set(ticket)
                spins.set(0)
                waited.set(0)
            with wait:
                _wait(system, waited)
                spins += where((pool + _CLAIMED_IN).atomic_read().differs(0), 0, 1)
                with when(spins > _SPINS_BEFORE_SLEEP):
                    _sleep(system, pool, worker)
                    spins.set(0)
    return as_value(0)


def _sleep(system: Pointer, pool: Pointer, worker: Pointer) -> None:
    """Block on the worker's lock. Whoever clears its flag releases the lock once."""
    is_asleep, must_wait = worker + _IS_ASLEEP, Variable(1)
    is_asleep.atomic("xchg", 1)
    with when((pool + _TICKET).atomic_read().differs(_CLOSED)):  # The call to wake may be over.
        must_wait.set(1 - is_asleep.atomic("xchg", 0))
    with when(must_wait > 0):
        call_system(system[SystemFunction.ACQUIRE], worker[_LOCK], 1)


def _worker(pool: Pointer, number: Value) -> Pointer:
    return pool + (POOL_BYTES // 8 + number * (WORKER_BYTES // 8))


def _wait(system: Pointer, waited: Variable) -> None:
    """Spin once, and now and then yield: the thread that is waited for may need this CPU."""
    pause()
    waited += 1
    with when((waited % _SPINS_BEFORE_YIELD).equals(0)):
        call_system(system[SystemFunction.YIELD])


def _take_tasks(pool: Pointer, thread: Value) -> None:
    """Run this thread's share of the tasks, and then steal from the others'."""
    words, fault = words_at(pool[_WORDS]), words_at(pool[_FAULT])
    scratch = words_at(pool[_SCRATCH] + thread * pool[_SCRATCH_BYTES])
    kernel, tasks, threads = pool[_KERNEL], pool[_TASKS], pool[_THREADS]
    claim = larger(1, tasks // (threads * _CLAIMS_PER_THREAD))
    with loop(threads) as turn:
        owner = (thread + turn) % threads
        cursor, stop = _worker(pool, owner) + _CURSOR, tasks * (owner + 1) // threads
        first = Variable(cursor.atomic("add", claim))
        with loop_while(lambda: first < stop):
            with loop(first.get(), smaller(first + claim, stop)) as task:
                call(kernel, words, fault, task, scratch)
            first.set(cursor.atomic("add", claim))
