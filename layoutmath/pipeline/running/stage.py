"""One rank's part in a step: its blocks, and when it sends and receives."""

from collections import deque
from collections.abc import Callable
from typing import Any

from layoutmath.core.libraries import TORCH
from layoutmath.distributed.background import Handle
from layoutmath.errors import LayoutError
from layoutmath.pipeline.running.links import Link, MessageKey
from layoutmath.pipeline.schedules import Block, Schedule

Forward = Callable[[Block, Any], tuple[Any, Any]]
Backward = Callable[[Block, Any, Any], Any]
Links = dict[tuple[int, int], Link]  # by sending and receiving stage


def input_of(block: Block) -> MessageKey:
    return MessageKey(block.piece, block.micro, block.slice, block.kind != "F")


def output_of(key: MessageKey) -> MessageKey:
    """What the pass that takes `key` hands on."""
    return key._replace(piece=key.piece + (-1 if key.gradient else 1))


def detached(value: Any) -> Any:
    """A value as another stage would get it. Backward must not run on into a piece that happens to be on this one."""
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    return value.detach() if TORCH.owns(value) else value


class StageRunner:
    """One rank's state during a step. It drops every value as soon as the last block that needs it is done."""

    def __init__(
        self,
        schedule: Schedule,
        stage: int,
        links: Links,
        forward: Forward,
        backward: Backward | None,
        weight: Backward | None,
    ) -> None:
        self.schedule, self.stage, self.links = schedule, stage, links
        self.forward, self.backward, self.weight = forward, backward, weight
        self.values: dict[MessageKey, Any] = {}  # that have arrived, or have yet to leave
        self.saved: dict[tuple[int, int, int], Any] = {}
        self.outputs: dict[tuple[int, int], Any] = {}
        self.with_gradient: set[tuple[int, int]] = set()  # the pieces and micro-batches whose backward has begun
        self.sending: deque[Handle] = deque()

    def destination(self, block: Block) -> int | None:
        """The stage that takes the block's result, if any does."""
        piece, placement = output_of(input_of(block)).piece, self.schedule.placement
        return placement[piece] if block.kind != "W" and 0 <= piece < len(placement) else None

    def compute(self, block: Block) -> None:
        key = input_of(block)
        given = self.values.get(key) if block.kind == "I" else self.values.pop(key, None)  # a W block needs it again
        result = self.run_forward(block, given) if block.kind == "F" else self.run_backward(block, given)
        if (peer := self.destination(block)) is not None:
            self.values[output_of(key)] = detached(result) if peer == self.stage else result
        elif block.kind == "F":
            self.outputs[block.micro, block.slice] = result

    def run_forward(self, block: Block, x: Any) -> Any:
        pair = self.forward(block, x)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"forward must return a pair (y, saved), but for {block} it returned {pair!r:.80}")
        y, saved = pair
        if y is None and self.destination(block) is not None:
            raise TypeError(f"forward gave None to pass on, for {block}")
        if self.backward is not None:
            self.saved[block.piece, block.micro, block.slice] = saved
        return y

    def run_backward(self, block: Block, dy: Any) -> Any:
        assert self.backward is not None
        unit = block.piece, block.micro, block.slice
        saved = self.saved[unit] if block.kind == "I" else self.saved.pop(unit)
        if dy is None and block.piece < len(self.schedule.placement) - 1:  # the functions would take it for the loss
            if block.kind != "W" and (block.piece, block.micro) in self.with_gradient:
                raise LayoutError(
                    f"{block} got None for a gradient, but a later slice got one, which flows back through this slice"
                    " too; return zeros instead"
                )
            return None
        self.with_gradient.add((block.piece, block.micro))
        dx = None if block.kind == "W" else self.backward(block, saved, dy)
        if block.kind != "I" and self.weight is not None:
            self.weight(block, saved, dy)
        return dx

    def send(self, peer: int, key: MessageKey, *, async_op: bool) -> None:
        with TORCH.without_autograd():  # the gradient comes back as a message of its own
            handle = self.links[self.stage, peer].send(key, self.values.pop(key), async_op)
        if async_op:
            self.sending.append(handle)
        while self.sending and self.sending[0].test():
            self.sending.popleft().wait()

    def finish_sends(self) -> None:
        while self.sending:
            self.sending.popleft().wait()

    def run_steps(self, *, in_background: bool) -> None:
        """Send and receive in the order of `schedule.steps`, which is safe if each message waits for the one before."""
        coming: dict[MessageKey, Handle] = {}
        for step in self.schedule.steps(self.stage):
            if isinstance(step, Block):
                if (key := input_of(step)) in coming:
                    self.values[key] = coming.pop(key).wait()
                self.compute(step)
                continue
            key = MessageKey(step.piece, step.micro, step.slice, step.gradient)
            if step.kind == "send":
                self.send(step.peer, output_of(key), async_op=in_background)
            elif in_background:
                coming[key] = self.links[step.peer, self.stage].recv(key, True)
            else:
                self.values[key] = self.links[step.peer, self.stage].recv(key, False)
        self.finish_sends()

    def run_overlapped(self) -> None:
        """Send each result at once, and keep a receive open on every link."""
        inboxes = [
            Inbox(link, [output_of(input_of(b)) for b in self.schedule.order(peer) if self.destination(b) == receiver])
            for (peer, receiver), link in self.links.items()
            if receiver == self.stage
        ]
        inbox_of = {key: inbox for inbox in inboxes for key in inbox.expected}
        for block in self.schedule.order(self.stage):
            key = input_of(block)
            if key in inbox_of:
                self.values[key] = inbox_of.pop(key).take(key)
            for inbox in inboxes:
                inbox.listen()
            self.compute(block)
            peer = self.destination(block)
            if peer is not None and peer != self.stage:
                self.send(peer, output_of(key), async_op=True)
        self.finish_sends()


class Inbox:
    """The receiving end of a link. It opens its receives in the order in which the other stage sends."""

    def __init__(self, link: Link, expected: list[MessageKey]) -> None:
        self.link, self.expected = link, deque(expected)
        self.opened: dict[MessageKey, Handle] = {}

    def open_next(self) -> None:
        key = self.expected.popleft()
        self.opened[key] = self.link.recv(key, True)

    def listen(self) -> None:
        if self.expected and (not self.opened or next(reversed(self.opened.values())).test()):
            self.open_next()

    def take(self, key: MessageKey) -> Any:
        while key not in self.opened:
            self.open_next()
        return self.opened.pop(key).wait()
