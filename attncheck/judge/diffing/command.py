"""Implements `attncheck diff` for two captures: it finds the first call at which they differ beyond rounding."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from attncheck.attention.problem import GRADIENTS
from attncheck.errors import UsageError
from attncheck.judge.captured import Notes
from attncheck.judge.diffing.pair import Pair, Side, distance
from attncheck.judge.saved import tensor_files_in
from attncheck.judge.storing import MANIFEST, read_header
from attncheck.text import count, one_line

# Rounding differences grow from layer to layer, and no bound on them is known. Tensors differ beyond rounding if their
# distance is this many times the largest one so far, or the dtype's step. docs/your-model.md has the measured growth.
JUMP = 8.0
# Inputs that differ by δ flip about that share of a ReLU's slopes, which moves a gradient by √δ. This is the part of √δ
# that counts as usual for dO.
_FLIPPED = 0.25
_REROUTED = 0.25  # the share of tokens that rounding may have sent to other experts
_SAME_FAULT = 0.25  # distance between the errors of two wrong results, below which they are wrong in one way

Place = tuple[str, int]  # a layer, and the number of its earlier calls


@dataclass
class Difference:
    reason: str  # "an argument", "an input" or "the kernel"
    text: str
    details: list[str] = field(default_factory=list)


@dataclass(order=True)
class _Backward:
    """What a pair's backward shows. It waits until the forward calls that came before it have been compared."""

    time: tuple[int, int]
    place: Place = field(compare=False)
    epsilon: float = field(compare=False)
    distances: dict[str, float] = field(compare=False)
    fault: Difference | None = field(compare=False)


class Drift:
    """Holds the largest distance so far that was put down to rounding."""

    def __init__(self) -> None:
        self.largest = 0.0
        self.steepest = 0.0  # the largest factor by which a distance has exceeded the usual one

    def beyond(self, distances: Mapping[str, float], least: float) -> str:
        """Returns the distances that are beyond rounding, in words. If there are none, it takes them all in."""
        usual = max(self.largest, least)
        if jumps := [f"{name} {_size(x)}" for name, x in distances.items() if not x <= JUMP * usual]:
            return f"{', '.join(jumps)}, where rounding so far explains {usual:.2g}"
        self.steepest = max([self.steepest, *(x / usual for x in distances.values())])
        self.take_in(distances)
        return ""

    def take_in(self, distances: Mapping[str, float]) -> None:
        self.largest = max([self.largest, *(x for x in distances.values() if x < torch.inf)])


def _size(x: float) -> str:
    return f"differs by {x:.2g} of its norm" if x < torch.inf else "is not finite in one of them"


class CaptureDiff:
    def __init__(self, a: Path, b: Path, device: torch.device) -> None:
        for folder in (a, b):
            if not (folder / MANIFEST).is_file():
                raise UsageError(
                    f"{folder} is not a capture, since it has no {MANIFEST}; give two captures or two runs"
                )
        self.drift, self.backward_drift, self.compared = Drift(), Drift(), 0
        self._is_padding_in_loss = False
        self._device, self._remarks = device, Counter[str]()
        files = [tensor_files_in(folder) for folder in (a, b)]
        self._notes = [Notes(folder, len(own)) for folder, own in zip((a, b), files, strict=True)]
        layers = [[read_header(path).layer.replace("_orig_mod.", "") for path in own] for own in files]
        if not set(layers[0]) & set(layers[1]):  # another model's names; its calls are paired in order
            layers[1] = [*layers[0][: len(layers[1])], *layers[1][len(layers[0]) :]]
        self._calls = [dict(zip(_places(names), own, strict=True)) for names, own in zip(layers, files, strict=True)]

    def first_difference(self) -> tuple[str, Difference] | None:
        """Returns the first difference in time, forward or backward, and where it is."""
        waiting: list[_Backward] = []
        for index, place in enumerate([*self._calls[0], None]):
            while waiting and (place is None or waiting[0].time[0] <= index):
                backward = heapq.heappop(waiting)
                if found := self._in_backward(backward):
                    return f"the backward of {self._name(backward.place)}", found
            if place is not None and (found := self._compare(place, index, waiting)):
                return self._name(place), found
        extra = (place for place in self._calls[1] if place not in self._calls[0])
        return next(((self._name(place), found) for place in extra if (found := self._unpaired(1))), None)

    def _name(self, place: Place) -> str:
        layer, earlier = place
        if not layer:
            return f"call {earlier}"
        is_repeated = any((layer, 1) in calls for calls in self._calls)
        return f"{layer} (its call {earlier + 1})" if is_repeated else layer

    def _unpaired(self, side: int) -> Difference | None:
        manifest, here, there = self._notes[1 - side].manifest, "AB"[side], "BA"[side]
        if manifest and manifest.complete and not manifest.skipped:
            return Difference("the model", f"only {here} makes this call")
        self._remarks[f"not compared, since the capture {there} is not whole"] += 1
        return None

    def _compare(self, place: Place, index: int, waiting: list[_Backward]) -> Difference | None:
        if place not in self._calls[1]:
            return self._unpaired(0)
        pair = Pair(*(Side(label, calls[place], self._device) for label, calls in zip("AB", self._calls, strict=True)))
        self.compared += 1
        for notes, side in zip(self._notes, (pair.a, pair.b), strict=True):
            notes.add(side.saved)
        if found := self._before_the_kernel(pair) or self._in_the_kernel(pair, ("out",)):
            return found
        self.drift.take_in(pair.outputs())
        if pair.a.problem.do is not None or pair.b.problem.do is not None:
            time = max(pair.a.saved.header.backward_after, pair.b.saved.header.backward_after), -index
            fault = self._in_the_kernel(pair, GRADIENTS)
            self._is_padding_in_loss |= pair.has_gradient_in_padding()
            heapq.heappush(waiting, _Backward(time, place, pair.epsilon, pair.output_gradients(), fault))
        return None

    def _before_the_kernel(self, pair: Pair) -> Difference | None:
        if sizes := pair.sizes():
            return Difference("an input", sizes)
        if arguments := "; ".join(pair.exact_arguments()):
            return Difference("an argument", arguments)
        inputs = self.drift.beyond(pair.inputs(), pair.epsilon)
        if inputs and pair.a.saved.header.after_routing and not self.drift.beyond(pair.inputs(_REROUTED), pair.epsilon):
            self._remarks["whose inputs differ in a few tokens, which rounding may have sent to other experts"] += 1
            self.drift.take_in(pair.inputs())
        elif inputs:
            hint = "No earlier call differs, so look at what makes them: tokens, weights, RoPE or the cache."
            return Difference("an input", inputs, [hint])
        if tensors := self.drift.beyond(pair.tensor_arguments(), pair.epsilon):
            return Difference("an argument", tensors)
        return None

    def _in_the_kernel(self, pair: Pair, names: tuple[str, ...]) -> Difference | None:
        """Judges each side on its own inputs, so that no earlier difference plays a part."""
        wrong = {side: [n for n in names if n in side.judgement.verdict.failures] for side in (pair.a, pair.b)}
        if not (sides := [side for side in wrong if wrong[side]]):
            if any(side.judgement.empty for side in wrong) and "out" in names:
                self._remarks["compared but not judged, since a pass would prove nothing"] += 1
            return None
        if wrong[pair.a] == wrong[pair.b] and all(_wrong_alike(pair, name) for name in wrong[pair.a]):
            self._remarks["in which both captures depart from the reference alike; run attncheck judge"] += 1
            return None
        if any(side.unread for side in sides):
            unread = "; ".join(f"{side.label} has {side.unread or 'none'}" for side in wrong)
            return Difference("the kernel, or an argument that was not read", unread)
        text = "; ".join(f"{', '.join(wrong[side])} is wrong in {side.label}" for side in sides)
        return Difference("the kernel", text, [str(side.explained()) for side in sides])

    def _in_backward(self, backward: _Backward) -> Difference | None:
        forward = max(self.drift.largest, backward.epsilon)
        if self._is_padding_in_loss:
            self._remarks["whose dO was not compared: the loss depends on padding rows, which differ"] += 1
        elif jump := self.backward_drift.beyond(backward.distances, max(forward, _FLIPPED * forward**0.5)):
            hint = "No later layer's attention differs, so look at the loss and at the backward between them."
            return Difference("an input", jump, [hint])
        return backward.fault

    def notes(self) -> Iterator[str]:
        for label, notes in zip("AB", self._notes, strict=True):
            yield from (f"{label}: {line}" for line in notes.lines())
        yield from (f"note: {count(number, 'call')} {remark}" for remark, number in self._remarks.items())


def _wrong_alike(pair: Pair, name: str) -> bool:
    a, b = pair.a.error(name), pair.b.error(name)
    return a.shape == b.shape and distance(a, b) < _SAME_FAULT


def _places(layers: list[str]) -> Iterator[Place]:
    earlier: Counter[str] = Counter()
    for layer in layers:
        yield layer, earlier[layer]
        earlier[layer] += 1


def diff_captures(a: Path, b: Path, show: Callable[[str], None]) -> bool:
    """Shows the first difference between two captures, and returns whether there is none."""
    comparison = CaptureDiff(a, b, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    found = comparison.first_difference()
    for line in (f"A  {a}", f"B  {b}", *comparison.notes()):
        show(one_line(line))
    if found is None:
        calls, largest = count(comparison.compared, "call"), comparison.drift.largest
        how = (
            f"inputs and outputs differ by at most {largest:.2g} of their norm"
            if largest
            else "their inputs and outputs are equal"
        )
        show(f"\nNo difference beyond rounding in {calls}: {how}.")
        return True
    where, difference = found
    show(f"\nThe first difference beyond rounding is in {one_line(where)}.")
    show(one_line(f"The reason is {difference.reason}: {difference.text}."))
    for detail in difference.details:
        show(f"\n{detail}")
    return False
