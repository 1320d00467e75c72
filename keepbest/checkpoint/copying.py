"""An item of one checkpoint, copied into another as it is stored."""

from keepbest.store.documents import checksum
from keepbest.store.location import Location
from keepbest.store.manifest import File, Index, Item
from keepbest.store.runs import StoredCheckpoint


def copy_item(source: StoredCheckpoint, name: str, run: Location, stem: str) -> Item:
    """`stem` begins the paths of the copies, and ends with the tag of the attempt that writes them."""
    item, index, files = source.item(name), source.index(name), {}
    moved = {
        path: f"{stem}.r0-{number:03d}.safetensors" for number, path in enumerate(item.files) if path != item.index
    }
    for path, new in moved.items():
        source.read_into(path, [data := memoryview(bytearray(item.files[path].size))])
        (run / new).write([data])
        files[new] = item.files[path].but(pooled=False)
    parts = (
        part.but(
            tensors={
                key: entry.but(slices=tuple(one.but(file=moved[one.file]) for one in entry.slices))
                for key, entry in part.tensors.items()
            }
        )
        for part in index.parts
    )
    text, path = Index(parts=tuple(parts)).to_bytes(), f"{stem}.index.json"
    (run / path).write([text])
    return item.but(index=path, files={path: File(size=len(text), checksum=checksum([text]))} | files)
