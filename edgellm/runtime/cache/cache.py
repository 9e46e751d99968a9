"""The KV caches and recurrent state of one or more sequences, in any back end's buffers."""

from collections.abc import Callable
from functools import partial

from edgellm.bundle.manifest import Manifest
from edgellm.bundle.state import RecurrentState, state_bytes
from edgellm.devices import host
from edgellm.errors import NoRoom
from edgellm.runtime.cache.buffers import Buffers, corner, no_content, padded
from edgellm.runtime.cache.state import Snapshot, Source, capacity_for, check_room

# Asking the system what is free takes as long as a small model's layer, so one answer covers this.
_GRANT_BYTES = 16 << 20


class Cache:
    source: Source | None = None  # what the sequences cross-attend to

    def __init__(self, manifest: Manifest, new_buffers: Callable[[], Buffers], mixed: bool) -> None:
        """Slots that may be `mixed` in a step share their buffers. Otherwise each gets new ones."""
        self._manifest = manifest
        self._new_buffers = new_buffers
        self._mixed = mixed
        self._buffers: dict[int, Buffers] = {}
        self._recurrent = [spec for spec in manifest.state if isinstance(spec, RecurrentState)]
        self.is_recurrent = bool(self._recurrent)
        self.bytes_for = partial(state_bytes, manifest.state, step_tokens=manifest.step_tokens)

    def locate(self, slot: int) -> tuple[Buffers, int]:
        """The buffers that hold a slot, and its index there."""
        key, index = (0, slot) if self._mixed else (slot, 0)
        if key not in self._buffers:
            self._buffers[key] = self._new_buffers()
        return self._buffers[key], index

    def grow(self, slot: int, length: int, tokens: int) -> None:
        """Make room for a sequence of `length` to reach `tokens`, or refuse if memory is short."""
        buffers, index = self.locate(slot)
        if tokens <= buffers.capacities[index]:
            return
        if not buffers.is_reserved:
            return buffers.call(self._reallocate, buffers, length, tokens)
        needed = self.bytes_for(tokens) - self.bytes_for(length)
        available = buffers.available_bytes(needed)
        check_room(tokens, needed, available)
        per_token = max(self.bytes_for(2) - self.bytes_for(1), 1)
        buffers.capacities[index] = tokens + min(_GRANT_BYTES, available - needed) // per_token

    def _reallocate(self, buffers: Buffers, length: int, tokens: int) -> None:
        old = buffers.capacities[0]
        new = capacity_for(max(length, tokens), self._manifest.context)
        needed = self.bytes_for(new) - self.bytes_for(old)
        check_room(tokens, needed, buffers.available_bytes(needed))
        buffers.capacities[0] = 0  # so that if this is cut short, the next step starts it again
        for spec in self._manifest.state:
            shape = buffers.shape(spec, new)
            if not old or shape != buffers.shape(spec, old):
                content = buffers.in_use(spec, 0, length) if length else no_content(spec)
                buffers.tensors[spec.name] = buffers.allocate(padded(content, shape))
        buffers.capacities[0] = new

    def snapshot(self, slot: int, length: int) -> Snapshot:
        if (needed := self.bytes_for(length)) > (available := host.available_memory()):
            raise NoRoom(
                f"A snapshot of {length:,} tokens needs {needed:,} bytes, and {available:,} are "
                "available. Drop earlier snapshots or free some memory."
            )
        buffers, index = self.locate(slot)
        specs = self._manifest.state if length else ()
        tensors = {spec.name: buffers.call(buffers.in_use, spec, index, length) for spec in specs}
        return Snapshot(length, self._manifest, tensors, self.source)

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        """Its tensors may hold more than its length, if it is a prefix of another snapshot."""
        buffers, index = self.locate(slot)
        for spec in self._manifest.state if snapshot.length or buffers.capacities[index] else ():
            content = snapshot.tensors[spec.name] if snapshot.length else no_content(spec)
            content = content[corner(buffers.shape(spec, snapshot.length))]
            buffers.call(buffers.write, buffers.buffer(spec.name, index), content)
        self.source = snapshot.source

    def checkpoint(self, slot: int, length: int) -> None:
        """Keep what `roll_back` needs. KV entries need no copy, as they are only written again."""
        if self.is_recurrent:
            buffers, index = self.locate(slot)
            buffers.call(self._back_up, buffers, index, length)

    def _back_up(self, buffers: Buffers, index: int, length: int) -> None:
        if index not in buffers.backups:
            needed = state_bytes(self._recurrent, 1, 1)
            check_room(length, needed, buffers.available_bytes(needed))
            zeros = ((spec.name, padded(no_content(spec), spec.sizes)) for spec in self._recurrent)
            buffers.backups[index] = {name: buffers.allocate(content) for name, content in zeros}
        for name, backup in buffers.backups[index].items():
            buffers.copy(buffers.buffer(name, index), backup)

    def roll_back(self, slot: int) -> None:
        """Undo the steps since the slot's last checkpoint."""
        buffers, index = self.locate(slot)
        for name, backup in buffers.backups.get(index, {}).items():
            buffers.call(buffers.copy, backup, buffers.buffer(name, index))

    def release(self, slot: int) -> None:
        if not self._mixed:
            self._buffers.pop(slot, None)
        elif shared := self._buffers.get(0):
            shared.capacities[slot] = 0
            shared.backups.pop(slot, None)
            shared.release(slot)
