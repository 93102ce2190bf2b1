"""The patches that release 0.2.0 wrote for an actor's state: changes to its plain data, each at a path."""

from collections.abc import Sequence

from greenroom.runtime._internal import pack_plain, unpack_plain

from .._patch import apply


def with_path_patches(whole: bytes, patches: Sequence[bytes]) -> bytes:
    """The state that they lead to. Its bytes may differ between processes, by the order of its sets."""
    state = unpack_plain(whole)
    for patch in patches:
        apply(state, unpack_plain(patch))
    return pack_plain(state)
