"""Errands: calls that one worker makes in the background for rank 0, apart from those that all ranks make."""

import itertools
import pickle
import queue
import threading
from collections.abc import Callable
from typing import Any

from hvdtrain.cluster import World, lifecycle
from hvdtrain.cluster.mailbox import Mailbox

#: The threads of this worker that carry out errands.
_threads: list[threading.Thread] = []


def start(world: World) -> Any:
    """Start the errand threads, and return `Errands` on rank 0. Collective."""
    mailbox = Mailbox(World(world.comm.Dup()))  # A world of its own, whose waits the watchdog ignores.
    if world.is_chief:
        return Errands(mailbox, world.size)
    _threads.append(_Thread(lambda: _serve(mailbox)))
    return None


def wait_for_the_end() -> None:
    while _threads:
        _threads.pop().join()


class Errands:
    """Rank 0's handle for sending errands, from any thread.

    Functions and arguments are sent by plain pickle.
    """

    def __init__(self, mailbox: Mailbox, size: int) -> None:
        self._mailbox, self._ranks = mailbox, range(1, size)
        self._outbox = _Queue(lambda rank, message: mailbox.send({rank: message}))
        self._numbers, self._is_open = itertools.count(), True
        #: The answers that somebody may still ask for, by their number. One that has not arrived is None.
        self._answers: dict[int, tuple | None] = {}
        self._receiving = {rank: threading.Lock() for rank in self._ranks}

    def tell(self, rank: int, function: Callable[..., object], *arguments: Any) -> None:
        """Have a worker call a function, with no answer. It must be quick, and must not fail."""
        self._outbox.put(rank, pickle.dumps((None, function, arguments), 5))

    def ask(self, rank: int, function: Callable[..., Any], *arguments: Any) -> "Answer":
        """Have a worker call a function and send back the result. A worker answers in the order of asking."""
        self._answers[number := next(self._numbers)] = None
        self._outbox.put(rank, pickle.dumps((number, function, arguments), 5))
        return Answer(self, rank, number)

    def wait(self, rank: int, number: int) -> Any:
        while (outcome := self._answers[number]) is None:
            with self._receiving[rank]:
                if not self._is_open:
                    raise ErrandFailed("the job has ended")
                if self._answers[number] is None:
                    self._receive(rank)
        result, problem = outcome
        if problem:
            raise ErrandFailed(problem)
        return result

    def forget(self, number: int) -> None:
        del self._answers[number]

    def close(self) -> None:
        for rank in self._ranks:
            self._outbox.put(rank, pickle.dumps(None))
        for rank in self._ranks:
            with self._receiving[rank]:
                self._is_open = False
                while self._receive(rank):
                    pass
        self._outbox.close()
        self._mailbox.close()

    def _receive(self, rank: int) -> bool:
        """Receive one answer, and return False if the worker has closed instead."""
        number, outcome = pickle.loads(self._mailbox.receive(rank))
        if number in self._answers:
            self._answers[number] = outcome
        return number is not None


class ErrandFailed(Exception):
    """The function has raised an error on the worker. The message is that error's."""


class Answer:
    def __init__(self, errands: Errands, rank: int, number: int) -> None:
        self._errands, self._rank, self._number = errands, rank, number

    def result(self) -> Any:
        return self._errands.wait(self._rank, self._number)

    def __del__(self) -> None:
        self._errands.forget(self._number)


def _serve(mailbox: Mailbox) -> None:
    """Carry out errands.

    Receiving, answering and sending each have a thread, so that neither a slow errand nor a large answer
    holds up the next message.
    """
    outbox = _Queue(lambda message: mailbox.send({0: message}))

    def answer(number: int, function: Callable[..., Any], arguments: tuple) -> None:
        try:
            outbox.put(pickle.dumps((number, (function(*arguments), "")), 5))
        except Exception as error:
            outbox.put(pickle.dumps((number, (None, f"{type(error).__name__}: {error}"))))

    questions = _Queue(answer)
    while errand := pickle.loads(mailbox.receive(0)):
        if errand[0] is None:
            errand[1](*errand[2])
        else:
            questions.put(*errand)
    questions.close()
    outbox.put(pickle.dumps((None, None)))
    outbox.close()
    mailbox.close()


class _Queue:
    """Calls a function in a thread. Unlike an executor, it still works in a script's exit handlers."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._waiting: queue.SimpleQueue[tuple | None] = queue.SimpleQueue()

        def work() -> None:
            while arguments := self._waiting.get():
                function(*arguments)

        self._thread = _Thread(work)

    def put(self, *arguments: Any) -> None:
        self._waiting.put(arguments)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()


class _Thread(threading.Thread):
    """A thread that starts at once. An error in it ends the job, as other ranks would wait for ever."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="hvdtrain-errands", daemon=True)
        self._work = work
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            lifecycle.fail(error)
