"""Finds arguments on which a module runs, by trying.

An argument's name suggests a few forms, whose widths are unknown. Each unknown starts as a prime,
so the op that fails shows which one was wrong, and what it should have been. A change is kept if
the module gets further with it.
"""

import inspect
import re
import traceback
import warnings
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.planner.trace import Tracer

_MOST_TRIES, _CLEAR_GAIN, _WIDEST = 150, 5, 2**15
_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97, 101, 103, 107, 109, 113)
_ABSENT, _UNKNOWN, _TOKENS = object(), -1, 16


class _Noise(tuple[int, ...]):
    """The shape of a random input."""


def _noise(*shape: int) -> _Noise:
    return _Noise(shape)


_SEQUENCE, _VECTOR, _ROWS = (_noise(*s, _UNKNOWN) for s in ((1, _TOKENS), (1,), (_TOKENS,)))
_PICTURES = [_noise(1, _UNKNOWN, *s) for s in ((16, 16), (2, 16, 16), (64,), (32, 32))]
_FEATURES = [
    _SEQUENCE,
    *_PICTURES,
    _ROWS,
    _noise(1, 4, 4, _UNKNOWN),
    _noise(1, 2, _UNKNOWN, 16, 16),
]
_ANGLES = [_SEQUENCE, _ROWS, _noise(1, _TOKENS, 1, _UNKNOWN)]
_CONDITIONS = {"text_embeds": _VECTOR, "image_embeds": _VECTOR, "time_ids": _noise(1, 6)}
_CONDITIONS |= {"resolution": _noise(1, 2), "aspect_ratio": _noise(1, 1)}
# The libraries' conventions for arguments. A list stands for a tensor of those integers.
_FORMS: dict[str, list[Any]] = {
    r"timesteps?|t|guidance|noise_level": [_noise(1), [1]],
    r"class_labels": [[0]],
    r"(img|txt)_ids": [_noise(_TOKENS, 3), _noise(1, _TOKENS, 3), _noise(1, _TOKENS, 4)],
    r"(decoder_)?input_ids|position_ids": [[[*range(_TOKENS)]]],
    r"cu_seqlens": [[0, _TOKENS]],
    r".*grid_thw": [[[1, 4, 4]]],
    r"temb|pooled_projections": [_VECTOR, _noise(1, 6, _UNKNOWN), _SEQUENCE],
    r"added_cond_kwargs": [_CONDITIONS],
    r"position_embeddings|rotary_emb": [*((one, one) for one in _ANGLES), *_ANGLES],
    r"encoder_hidden_states|key_value_states|cross_attention_states": [_SEQUENCE, _ROWS],
    r"(encoder_)?attention_mask": [None, [[1] * _TOKENS]],
}
_OTHER = [None, _SEQUENCE, _VECTOR, _ROWS, 4, (4, 4), _PICTURES[0]]


def _forms_of(module: nn.Module) -> dict[str, list[Any]]:
    """For each argument that is worth giving, its forms, the likeliest first."""
    found: dict[str, list[Any]] = {}
    for name, argument in inspect.signature(module.forward).parameters.items():
        if argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
            continue
        known = next((forms for key, forms in _FORMS.items() if re.fullmatch(key, name)), [])
        if not found:
            found[name] = known or _FEATURES
        elif argument.default is argument.empty:
            found[name] = [*known, None] if known else _OTHER
        elif known:
            found[name] = [*known, _ABSENT]
    return found


class _Guess(NamedTuple):
    forms: dict[str, Any]
    widths: dict[str, int]  # those that have been worked out, by argument


class _Failure(NamedTuple):
    progress: int
    place: tuple[Any, ...]
    words: set[str]  # of the error and the lines that led to it
    clashes: list[tuple[int, int]]  # sizes that were found, and those that may have been wanted


def _clashes(call: Any) -> Iterator[tuple[int, int]]:
    leaves = _torch.tree_leaves(call)
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
    numbers = [leaf for leaf in leaves if type(leaf) is int and leaf > 1]
    for shape in shapes:
        for other in shapes:
            yield from zip(reversed(shape), reversed(other), strict=False)
            yield shape[-1], other[0]
            yield shape[min(1, len(shape) - 1)], other[0]
        for size in (shape[-1], shape[min(1, len(shape) - 1)]):
            yield from ((size, number) for number in (prod(numbers), *numbers[-1:], sum(numbers)))


class _Search:
    """Tries guesses on one module, and keeps each change with which its forward gets further."""

    def __init__(self, tracer: Tracer, module: nn.Module, is_part: bool) -> None:
        self._tracer, self._module, self._is_part = tracer, module, is_part
        self._forms, self._primes = _forms_of(module), dict[str, int]()
        weights = [p for p in module.parameters() if p.is_floating_point() and p.ndim > 1]
        self._like, self._tries = weights[0], 0
        self._usual = list(dict.fromkeys(weight.shape[1] for weight in weights))[:2]
        self._widest = min(_WIDEST, max(max(len(w), prod(w.shape[1:])) for w in weights))
        self._seen: set[tuple[Any, ...]] = set()

    def _made(self, name: str, form: Any, widths: dict[str, int]) -> Any:
        if isinstance(form, _Noise):
            if _UNKNOWN in form and name not in self._primes:
                self._primes[name] = _PRIMES[len(self._primes) % len(_PRIMES)]
            shape = [widths.get(name, self._primes[name]) if n == _UNKNOWN else n for n in form]
            values = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
            return values.to(self._like.device, self._like.dtype)
        if isinstance(form, dict):
            return {key: self._made(key, one, widths) for key, one in form.items()}
        if isinstance(form, tuple):
            return tuple(self._made(name, one, widths) for one in form)
        return torch.tensor(form, device=self._like.device) if isinstance(form, list) else form

    def _try(self, guess: _Guess) -> dict[str, Any] | _Failure:
        """Runs the module on a guess. Returns the inputs if that works, and else how it failed."""
        given = ((name, form) for name, form in guess.forms.items() if form is not _ABSENT)
        inputs = {name: self._made(name, form, guess.widths) for name, form in given}
        self._tries += 1
        try:
            self._tracer.run(self._module, inputs, self._is_part)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            text = " ".join([str(error), *(frame.line or "" for frame in frames)])
            clashes = dict.fromkeys(_clashes(self._tracer.recorder.failed_call))
            return _Failure(
                self._tracer.progress,
                (type(error), *(frame.lineno for frame in frames)),
                set(re.findall(r"\w+", text)),
                [(found, wanted) for found, wanted in clashes if found != wanted],
            )
        return inputs

    def _repairs(self, guess: _Guess, failure: _Failure, bold: bool) -> Iterator[_Guess]:
        """With `bold`, a prime may be only a term of the size that clashed."""
        open_ = {name: prime for name, prime in self._primes.items() if name not in guess.widths}
        widths = [
            (name, prime + wanted - found if bold else wanted * prime / found)
            for found, wanted in failure.clashes
            for name, prime in open_.items()
            if found
            and (
                found > prime and not _is_prime_multiple(found, open_)
                if bold
                else found % prime == 0
            )
        ]
        if bold and not failure.clashes:  # the module has checked a width itself
            widths = [(name, width) for name in list(open_)[:1] for width in self._usual]
        likely = (pair for pair in widths if pair[1] % 1 == 0 < pair[1] <= self._widest)
        for name, width in list(dict.fromkeys(likely))[:4]:
            yield guess._replace(widths=guess.widths | {name: int(width)})

    def _changes(self, guess: _Guess, failure: _Failure) -> Iterator[_Guess]:
        for name in sorted(self._forms, key=lambda name: name not in failure.words):
            for form in self._forms[name]:
                if form is not guess.forms[name]:
                    widths = {key: width for key, width in guess.widths.items() if key != name}
                    yield _Guess(guess.forms | {name: form}, widths)

    def _solve_widths(self, guess: _Guess) -> tuple[_Guess, Any]:
        """Infers the widths that let the module run further. Returns a guess and its outcome."""
        outcome = self._try(guess)
        if isinstance(outcome, _Failure):
            for repaired in (
                r for bold in (False, True) for r in self._repairs(guess, outcome, bold)
            ):
                if self._tries >= _MOST_TRIES:
                    break
                after = self._try(repaired)
                if not isinstance(after, _Failure):
                    return repaired, after
                if after.progress > outcome.progress:
                    return self._solve_widths(repaired)
        return guess, outcome

    def run(self) -> dict[str, Any] | None:
        """The inputs on which the module runs, or None if none were found within the limit."""
        guess, outcome = self._solve_widths(_Guess({n: f[0] for n, f in self._forms.items()}, {}))
        while isinstance(outcome, _Failure):
            self._seen.add((outcome.progress, outcome.place))
            best: Any = None
            for change in self._changes(guess, outcome):
                if self._tries >= _MOST_TRIES:
                    return None
                change, after = self._solve_widths(change)
                if not isinstance(after, _Failure):
                    return after
                is_new = (after.progress, after.place) not in self._seen
                if is_new and after.progress >= (
                    best[1].progress + 1 if best else outcome.progress
                ):
                    best = change, after
                    if after.progress > outcome.progress + _CLEAR_GAIN:
                        break
            if best is None:
                return None
            guess, outcome = best
        return dict(outcome)


def _is_prime_multiple(size: int, primes: dict[str, int]) -> bool:
    return any(size % prime == 0 for prime in primes.values())


def probe(tracer: Tracer, module: nn.Module, is_part: bool) -> dict[str, Any] | None:
    """Keyword arguments on which `module`, which has a matrix, has now been traced."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Search(tracer, module, is_part).run()
