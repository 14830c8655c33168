"""Datasets reach the workers even if those do not share the driver's disk."""

from functools import partial
from pathlib import Path

from playfield.cluster.backends.backend import Backend, Resources
from playfield.replay.common.stores import (
    DatasetRef,
    LocalStore,
    Store,
    UriStore,
    WorkerStore,
    is_uri,
    local_path,
    store_at,
)


def share(backend: Backend, name: str, place: str) -> Store:
    """Return a store that any worker can use. Workers reach a URI themselves, and a path through
    one worker on the driver's node."""
    if is_uri(place):
        return UriStore(place)
    folder = Path(place).absolute()
    if not backend.is_cluster:
        return LocalStore(folder)
    here = Resources(node=backend.nodes()[0].node, pinned=True)
    return WorkerStore(backend.spawn(f"files-{name}", partial(LocalStore, folder), here))


def dataset_ref(place: str, store: Store, grows: bool = False) -> DatasetRef:
    """Refer to the dataset as it is now, so that every learner gets the same one."""
    path = Path(place).absolute() if grows else local_path(place)
    files = store_at(place) if grows else LocalStore(path)
    sizes = {
        name: size for name, size in files.sizes().items() if name.endswith((".json", ".parquet"))
    }
    return DatasetRef(path, sizes, store, grows)
