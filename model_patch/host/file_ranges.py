"""Cuts up a tensor that is mapped from a file, so that dynamic VRAM can still read the parts from there."""

from torch import Tensor

FILE_RANGE = "_comfy_tensor_file_slice"


def is_read_from_file(tensor: Tensor) -> bool:
    """Such a tensor is mapped read-only."""
    return hasattr(tensor.untyped_storage(), FILE_RANGE)


def with_own_storage(view: Tensor) -> Tensor:
    """The same memory, as a tensor that fills its storage.

    Dynamic VRAM reads a weight straight from its file, going by a file range noted on its storage, but only for a
    tensor that fills that storage. A plain view would go the slow way, through the mapping and the page cache.
    """
    parent = view.untyped_storage()
    start = int(view.storage_offset()) * view.element_size()
    storage = parent[start : start + view.nbytes]
    notes = dict(vars(parent))  # Among them, the references that keep the file mapped.
    if (file_range := notes.get(FILE_RANGE)) is not None:
        notes[FILE_RANGE] = file_range._replace(offset=file_range.offset + start, size=view.nbytes)
    vars(storage).update(notes)
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())
