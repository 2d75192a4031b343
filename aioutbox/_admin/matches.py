"""The records that a search found, kept so that a change touches no others."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from aioutbox._admin.filters import Selection

_ID_BYTES = 16


@dataclass(frozen=True, slots=True, eq=False)
class Matches:
    """The ids that `Admin.select` found, oldest first. A million ids take 16 MB.

    Use `len` to count them. Pass the object to `requeue`, `skip` or `fail` to change only these.
    """

    selection: Selection
    """The filters of the search, with the defaults of a change added."""
    as_of: datetime
    """Records that were written, or that failed, after this time were left out."""
    _packed: bytearray = field(repr=False)

    def __len__(self) -> int:
        return len(self._packed) // _ID_BYTES

    def __iter__(self) -> Iterator[UUID]:
        return (UUID(id) for (id,) in self.batches(1))

    @property
    def fingerprint(self) -> str:
        """A hash of the ids, by which two processes can check that they found the same records."""
        return hashlib.sha256(self._packed).hexdigest()

    def batches(self, size: int) -> Iterator[list[str]]:
        """The ids in hexadecimal, `size` at a time."""
        return unpack(self._packed, size)


def pack(ids: Iterable[str]) -> bytes:
    return bytes.fromhex("".join(ids).replace("-", ""))


def unpack(packed: bytearray, size: int) -> Iterator[list[str]]:
    step = size * _ID_BYTES
    for start in range(0, len(packed), step):
        yield packed[start : start + step].hex(" ", _ID_BYTES).split()
