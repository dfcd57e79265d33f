"""How much more a device can take."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from .._core import loader
from .._core.backend import DeviceState
from .._core.ledger import ledger

if TYPE_CHECKING:
    from .._core.ledger import Account
    from .snapshot import Snapshot


def state_of(device_id: str) -> DeviceState:
    backend = device_id.partition(":")[0]
    if backend in loader.imported():
        with suppress(Exception):  # A broken driver must not keep the rest from being reported.
            return loader.load(backend).device_state(device_id)
    return DeviceState(None, None, False)


def room_on(account: Account, now: Snapshot, held: int) -> int:
    """The bytes left for a line that holds `held`, before it meets a limit or the device is full."""
    device, state = now.devices.get(account.id, now), state_of(account.id)
    rooms = [min(account.capacity, account.run_limit) - device._in_use()]
    if state.free_bytes is not None:
        rooms.append(state.free_bytes + device.cached_bytes + device.library_cached_bytes)
    # The books do not say which pool a line uses, but it is one that holds at least as much.
    rooms += [pool.limit - pool.in_use for pool in ledger.pools(account) if pool.in_use >= held]
    if state.room_in_pool is not None and device.library_bytes >= held:
        rooms.append(state.room_in_pool)
    return max(min(rooms), 0)
