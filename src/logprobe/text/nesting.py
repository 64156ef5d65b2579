"""The depth of parsed JSON, found without recursion."""

from typing import Any

_CONTAINERS = frozenset({list, dict})


def deeper_than(value: Any, limit: int) -> bool:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(limit):
        below = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            if not _CONTAINERS.isdisjoint(map(type, children)):  # Quick on a long list of ids.
                below += [child for child in children if type(child) in _CONTAINERS]
        if not (level := below):
            break
    return bool(level)
