"""How much more a device can take."""

from __future__ import annotations

import functools
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from .._core import loader
from .._core.backend import DeviceState
from .._core.contexts.pool import registry
from .._core.ledger import ledger
from .._core.ordering import releases
from .._core.pools import trimming
from .._core.pools.host_room import host_room
from .._core.pools.spilling import spilling_pools
from .._tracking.switch import keep_tracking
from .library_pools import library_pools

if TYPE_CHECKING:
    from .._core.ledger import Account
    from .._core.pools.policy import CachingPool, DevicePool
    from .snapshot import Snapshot


def state_of(device_id: str) -> DeviceState:
    backend = device_id.partition(":")[0]
    if backend in loader.imported():
        with suppress(Exception):  # A broken driver must not keep the rest from being reported.
            return loader.load(backend).device_state(device_id)
    return DeviceState(None, None, False)


def free_bytes(account: Account) -> int | None:
    """By the driver, or else by the card's meter. Either counts all processes."""
    if (free := state_of(account.id).free_bytes) is not None:
        return free
    used = None if account.meter is None else account.meter.card_bytes()
    return None if used is None else max(account.capacity - used, 0)


def room_on(account: Account, now: Snapshot, held: int) -> int:
    """The bytes left for a line that holds `held`, before it meets a limit or the device is full."""
    device, state = now.devices.get(account.id, now), state_of(account.id)
    rooms = [min(account.capacity, account.run_limit) - device._in_use()]
    if state.free_bytes is not None:
        rooms.append(state.free_bytes + device.cached_bytes + device.library_cached_bytes)
    # The books do not say which pool a line uses, but it is one that holds at least as much.
    pools = [pool for pool in ledger.pools(account) if pool.in_use + pool.spilled_bytes >= held]
    rooms += [pool.limit - pool.in_use for pool in pools]
    if state.room_in_pool is not None and device.library_bytes >= held:
        rooms.append(state.room_in_pool)
    spills = any(pool.spills for pool in pools)
    return max(min(rooms), 0) + (_host_room_at(round(time.monotonic(), 1)) if spills else 0)


@functools.lru_cache(1)
def _host_room_at(moment: float) -> int:
    """Asking the system takes longer than all the rest of a `report()`, so an answer serves for a moment."""
    return host_room()


def available_bytes() -> int:
    """The most that the current pool could allocate now, in all.

    It allows for every limit, for the caches that devmem can empty, and for what the driver says is free,
    where it says so. Buffers that could be spilled count as room. It frees nothing. One buffer may have to be
    smaller: see `DeviceInfo.max_alloc_bytes`. Raises `NoDeviceError` if there is no device.

    Where the driver gives no figure, as on OpenCL, it turns tracking on to count the program's other memory.
    """
    pool = registry.routes.pool_for(None)
    if free_bytes(pool.policy.account) is None:
        keep_tracking()
    return available_in(pool)


def available_in(pool: DevicePool) -> int:
    ledger.check_fork()
    trimming.check_open(pool)
    releases.catch_up()
    account = pool.policy.account
    movable = sum(each.movable_bytes for each in spilling_pools(account))
    movable = movable and min(movable, host_room())
    own_spare = pool.reserved - pool.in_use + _quarantined(pool)
    others = [each for each in ledger.pools(account) if each is not pool]
    idle = sum(_quarantined(each) + sum(part.size for part in each.idle_segments()) for each in others)
    spare = own_spare + idle + movable
    libraries = [each for each in library_pools() if each.device_id == account.id]
    # PyOpenCL's pools are the program's own to empty.
    emptiable = sum(each.cached for each in libraries if each.library != "PyOpenCL")
    theirs = max(account.external, sum(each.in_use for each in libraries))
    theirs += sum(each.cached for each in libraries) - emptiable
    rooms = [account.capacity - account.reserved - theirs + spare, account.room_under_run_limit() + spare]
    if pool.has_limit:
        # The guards of a closed buffer have raised the allowance, which falls again when they go.
        allowance = pool.allowance - sum(each.extent - each.nbytes for each in list(pool.quarantined))
        rooms.append(pool.limit + allowance - pool.reserved + own_spare + min(pool.movable_bytes, movable))
    if (free := free_bytes(account)) is not None:
        free += emptiable
        rooms.append(free - free % pool.source.page_size + spare)
    return max(min(rooms), 0)


def _quarantined(pool: CachingPool) -> int:
    """The bytes of the closed buffers that the sanitizer keeps until memory is short."""
    return sum(each.block_size for each in list(pool.quarantined))
