"""Caches image encodings, heatmaps and captions on disk, for reuse across runs."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from answerme_jax.core.filesystem import write_atomically
from answerme_jax.core.hashing import hash_json
from answerme_jax.core.image_cache import CachedImage
from pnp.fingerprints import DEFAULT_PROCEDURE_VERSION, PUBLISHED_PROCEDURE_VERSION


@dataclass(frozen=True)
class DiskCache:
    """Stores arrays under a digest of their inputs. A `directory` of None disables caching."""

    directory: Path | None = None

    def for_model(self, get_fingerprint: Callable[[], str]) -> DiskCache:
        """Returns one model's subdirectory. A disabled cache does not compute the fingerprint."""
        if self.directory is None:
            return self
        versions = DEFAULT_PROCEDURE_VERSION, PUBLISHED_PROCEDURE_VERSION
        return DiskCache(self.directory / hash_json([get_fingerprint(), versions]))

    def get_or_compute[Item: tuple[CachedImage[Any], Any]](
        self,
        namespace: str,
        options: object,
        items: list[Item],
        compute: Callable[[list[Item]], Sequence[Sequence[Any]]],
    ) -> Sequence[Sequence[Any]]:
        """Returns some arrays for each item.

        Args:
            namespace: The subdirectory for this type of result.
            options: What all results depend on. It is identified by its `repr`.
            items: Pairs of an image, and a value whose `repr` identifies the rest of the inputs.
            compute: Called at most once, with all items that are not cached.
        """
        if self.directory is None:
            return compute(items)
        paths = [
            self.directory / namespace / image.digest / f"{hash_json(repr((options, value)))}.npz"
            for image, value in items
        ]
        results = {path: _read_arrays(path) for path in paths}
        misses = {path: item for path, item in zip(paths, items, strict=True) if not results[path]}
        if misses:
            for path, arrays in zip(misses, compute(list(misses.values())), strict=True):
                results[path] = list(map(np.asarray, arrays))
                buffer = io.BytesIO()
                np.savez(buffer, *results[path])
                with suppress(OSError):  # The directory may be read-only or full.
                    write_atomically(path, buffer.getvalue())
        return [results[path] for path in paths]


def _read_arrays(path: Path) -> list[np.ndarray]:
    """Returns no arrays if the file is missing or damaged."""
    with suppress(Exception), np.load(io.BytesIO(path.read_bytes())) as archive:
        return list(archive.values())
    return []
