"""Keys and values of earlier conversations, found again by what their tokens and images were."""

from dataclasses import dataclass

from torch import Tensor

_MOST_ENTRIES = 64  # each look-up compares with all of them


def common_length(one: Tensor, other: Tensor) -> int:
    length = min(len(one), len(other))
    differing = (one[:length] != other[:length]).nonzero()
    return int(differing[0]) if len(differing) else length


@dataclass(eq=False)
class Prefix:
    content: Tensor  # token ids, with a negative key for each image token
    saved: Tensor  # on the device, from `Decoder.extract`


class Prefixes:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # in bytes
        self.entries: list[Prefix] = []  # least recently used first

    @property
    def bytes(self) -> int:
        return sum(entry.saved.nbytes for entry in self.entries)

    def longest(self, content: Tensor) -> tuple[int, Prefix | None]:
        matches = ((common_length(content, entry.content), entry) for entry in reversed(self.entries))
        return max(matches, key=lambda match: match[0], default=(0, None))

    def touch(self, entry: Prefix) -> None:
        self.entries.remove(entry)
        self.entries.append(entry)

    def make_room(self, content: Tensor, size: int) -> bool:
        """Evict for a new entry of `size` bytes, or say that it is not worth storing."""
        if size > self.limit or self.longest(content)[0] == len(content):
            return False
        self.entries = [old for old in self.entries if common_length(content, old.content) < len(old.content)]
        while self.entries and (self.bytes + size > self.limit or len(self.entries) >= _MOST_ENTRIES):
            del self.entries[0]
        return True
