"""A handle through which one Python process uses a model that is split over local ranks."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from typing_extensions import Self

from spectp.errors import ShardError
from spectp.launcher import hosting
from spectp.launcher.connection import Connection
from spectp.launcher.parcels import pack


class _LocalCopy(NamedTuple):
    """A copy of a record, such as a config, whose changes the ranks get before the next call."""

    copy: Any
    pickled: bytes


class _Number(int):
    """Stands for an object on the ranks, without keeping its handle alive."""


class _Session:
    """What all handles on one set of ranks share."""

    def __init__(self, ranks: int) -> None:
        self.connection = Connection(ranks)
        self._handles = weakref.WeakValueDictionary[int, "Remote"]()
        # Each is listed under its owner's number and its attribute's name.
        self._local_copies: dict[tuple[int, str], _LocalCopy] = {}

    def call(self, *call: Any) -> Any:
        for (owner, name), local in list(self._local_copies.items()):
            if (pickled := self._pickled(local.copy)) != local.pickled:
                self._local_copies[owner, name] = local._replace(pickled=pickled)
                self._send(hosting.update, _Number(owner), name, local.copy)
        return self._send(*call)

    def attribute(self, owner: int, name: str) -> Any:
        value = self.call(hosting.attribute, _Number(owner), name)
        if not hosting.is_record(value):
            return value
        if (earlier := self._local_copies.get((owner, name))) and type(earlier.copy) is type(value):
            hosting.copy_into(earlier.copy, value)
            value = earlier.copy
        self._local_copies[owner, name] = _LocalCopy(value, self._pickled(value))
        return value

    def release(self, number: int) -> None:
        if number and not any(owner == number for owner, _ in list(self._local_copies)):
            self.connection.released.append(number)

    def _pickled(self, value: Any) -> bytes:
        return pack(value, self._number_of)[0]

    def _send(self, *call: Any) -> Any:
        return self.connection.call(call, self._number_of, self._handle_of)

    def _number_of(self, value: Any) -> int | None:
        if isinstance(value, Remote) and value._session is not self:
            raise ShardError("a handle can only be passed to the ranks that it came from")
        if isinstance(value, Remote):
            return value._number
        return int(value) if isinstance(value, _Number) else None

    def _handle_of(self, number: int) -> "Remote":
        if (handle := self._handles.get(number)) is None:
            handle = self._handles[number] = Remote(self, number)
            weakref.finalize(handle, self.release, number)
        return handle


class Remote:
    """A handle for a model on local ranks, or for a part of one. `spectp.remote` makes it.

    Calls, methods and attributes run on all ranks, without gradients, and give the first rank's
    result with whole tensors on the CPU. Modules, optimizers and iterators stay on the ranks, and
    come back as further handles.
    """

    _session: _Session
    _number: int

    def __init__(self, session: _Session, number: int) -> None:
        vars(self).update(_session=session, _number=number)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function(model, *args)` on every rank, with gradients on.

        Args:
            function: Any function, also a lambda or one that was defined after the ranks started.
                What it refers to is copied to the ranks.
            args: Further arguments. A handle arrives as the object that it stands for.

        Returns:
            The first rank's result.
        """
        return self._session.call(function, self, *args)

    def close(self) -> None:
        """Ends the ranks."""
        self._session.connection.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(hosting.call, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        # Python and notebooks look for special methods, which must not reach the ranks.
        if name.startswith(("__", "_ipython_", "_repr_")) or name in ("_session", "_number"):
            raise AttributeError(name)
        return self._session.attribute(self._number, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.run(setattr, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.run(operator.getitem, key)

    def __len__(self) -> int:
        return int(self.run(len))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        return self.run(iter)

    def __next__(self) -> Any:
        return self.run(next)

    def __dir__(self) -> list[str]:
        return ["run", "close", *self.run(dir)]

    def __repr__(self) -> str:
        return f"Remote({self.run(repr) if self._session.connection.is_open else 'closed'})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def remote(build: Callable[..., Any], ranks: int, *args: Any) -> Remote:
    """Builds a model on new local ranks, splits it, and returns a handle for it.

    If this machine has a GPU for each rank, the model goes there. The ranks end with `close()`,
    with the last handle, or with this process.

    Args:
        build: Returns the model, or a pipeline. If that is not split yet, all ranks become its
            tensor ranks. For one that does not fit a process, use `spectp.hf.from_pretrained`.
        ranks: How many.
        args: The arguments of `build`.

    Returns:
        A handle that works like the model.

    Example:
        >>> with spectp.remote(spectp.hf.from_pretrained, 4, "Qwen/Qwen3-32B") as model:
        ...     tokens = model.generate(ids, max_new_tokens=20)
    """
    if not callable(build) or isinstance(build, nn.Module):
        raise ShardError(
            f"remote takes a function that builds the model, not a {type(build).__name__}"
        )
    session = _Session(ranks)
    try:
        handle: Remote = session.call(hosting.load, build, args, str(session.connection.stop_file))
    except BaseException:
        session.connection.close()
        raise
    return handle
