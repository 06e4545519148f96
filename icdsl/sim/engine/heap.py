"""Min-heaps, tournament trees and stacks of integers, in fixed arrays.

Element 0 of a heap or a stack holds its length, so an array of zeros is empty.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from icdsl.base.jit import compiled

Record = Any
Records = NDArray[Any]
Integers = NDArray[np.int32]

NODE = np.dtype([("key", "f8"), ("item", "i8")], align=True)


@compiled
def least(heap: Records) -> float:
    """The smallest key, or inf."""
    key: float = heap[1].key if heap[0].item else np.inf
    return key


@compiled
def push(heap: Records, item: int, key: float) -> None:
    heap[0].item += 1
    at = heap[0].item
    while at > 1 and key < heap[at >> 1].key:
        heap[at].key, heap[at].item = heap[at >> 1].key, heap[at >> 1].item
        at >>= 1
    heap[at].key, heap[at].item = key, item


@compiled
def pop(heap: Records) -> int:
    """Remove the item with the smallest key."""
    item: int = heap[1].item
    length = heap[0].item
    heap[0].item -= 1
    last, at, child = heap[length], 1, 2
    while child < length:
        child += heap[child + 1].key < heap[child].key
        if heap[child].key >= last.key:
            break
        heap[at].key, heap[at].item = heap[child].key, heap[child].item
        at, child = child, 2 * child
    heap[at].key, heap[at].item = last.key, last.item
    return item


@compiled
def set_key(tree: Records, item: int, key: float) -> None:
    """In a tournament tree of 2n nodes, item i has node n + i, and node 1 is a copy of the one with the least key."""
    at = (len(tree) >> 1) + item
    while at and (tree[at].key != key) | (tree[at].item != item):
        tree[at].key, tree[at].item = key, item
        rival = tree[at ^ 1]
        # A branch here would be mispredicted half of the time.
        item += (rival.item - item) * (rival.key < key)
        key = rival.key if rival.key < key else key
        at >>= 1


@compiled
def stack(items: Integers, item: int) -> None:
    items[0] += 1
    items[items[0]] = item


@compiled
def unstack(items: Integers) -> int:
    items[0] -= 1
    item: int = items[items[0] + 1]
    return item
