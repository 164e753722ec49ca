"""The order in which the items of a plan start."""

from collections.abc import Iterable
from functools import lru_cache
from graphlib import TopologicalSorter

from shipfold.events.value_objects import Item


def build_dependency_graph(items: Iterable[Item]) -> dict[str, list[str]]:
    """Map each item id to its dependencies in `items`. Other dependencies were merged under an earlier plan."""
    items_by_id = {item.id: item for item in items}
    return {
        item_id: [dependency for dependency in item.dependencies if dependency in items_by_id]
        for item_id, item in items_by_id.items()
    }


@lru_cache(maxsize=256)
def sort_by_critical_path(items: tuple[Item, ...]) -> list[Item]:
    """Sort `items` by the total size of the longest dependency path that starts at each, in descending order."""
    graph = build_dependency_graph(items)
    sizes = {item.id: item.size for item in items}
    path_sizes = dict(sizes)
    for item_id in reversed(list(TopologicalSorter(graph).static_order())):
        for dependency in graph[item_id]:
            path_sizes[dependency] = max(path_sizes[dependency], sizes[dependency] + path_sizes[item_id])
    return sorted(items, key=lambda item: -path_sizes[item.id])
