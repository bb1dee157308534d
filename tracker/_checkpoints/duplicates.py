"""Storing once what is the same on all ranks.

Each rank compares digests of its state with rank 0's, and sends only what differs. In the file, the
ranks' states then share those objects, which ``torch.save`` writes once.
"""

import hashlib
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from tracker._checkpoints.codec import TreePath, map_leaves, tag_of, tagged
from tracker._checkpoints.contents import RankState
from tracker._shared.digests import Digest, is_readable

#: The digest of each tensor and of each attached object, by its path in a packed state.
Digests = dict[TreePath, str]


def digests_of(state: RankState) -> Digests:
    pending: dict[TreePath, Digest] = {}

    def start(path: TreePath, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if is_readable(leaf):
            pending[path] = Digest(str(leaf.dtype), leaf)
        return None

    # All digests are started before any is read, so the device is waited for once.
    map_leaves(state, start, into_tags=True)
    found = {path: digest.hex(16) for path, digest in pending.items()}
    for name, each in state["objects"].items():
        outline = map_leaves(each, _digest_from(found), ("objects", name), into_tags=True)
        found["objects", name] = hashlib.blake2b(
            ascii(outline).encode(), digest_size=16
        ).hexdigest()
    return found


def _digest_from(found: Digests) -> Any:
    return lambda path, leaf: found.get(path, id(leaf)) if isinstance(leaf, Tensor) else leaf


def without(state: RankState, own: Digests, first: Container[str]) -> RankState:
    """Puts a placeholder for each object and tensor whose digest is among rank 0's."""

    def replace(path: TreePath, value: Any) -> Any:
        return tagged("same", own[path]) if path in own and own[path] in first else value

    objects = {name: replace(("objects", name), each) for name, each in state["objects"].items()}
    result: RankState = map_leaves(state | {"objects": objects}, replace, into_tags=True)
    return result


def with_shared(states: list[RankState], first: Mapping[TreePath, str]) -> list[RankState]:
    """Puts rank 0's objects and tensors in the place of the other ranks' placeholders."""
    shared = {}
    for path, digest in first.items():
        shared[digest] = states[0]
        for key in path:
            shared[digest] = shared[digest][key]

    def put_back(_: TreePath, value: Any) -> Any:
        if tag_of(value) == "same":
            return shared[value["arguments"][0]]
        if tag_of(value):
            return value | {"arguments": map_leaves(value["arguments"], put_back)}
        return value

    return [states[0], *(map_leaves(each, put_back) for each in states[1:])]
