import numpy as np
import pytest

import answerme_jax
from answerme_jax.core.image_cache import CachedImage
from pnp import Blip
from pnp.disk_cache import DiskCache
from tests.support.tiny_models import write_blip


@pytest.mark.slow
def test_disk_cache_hit_skips_blip_and_preserves_answers(
    model, tiny_options, tmp_path, coffee, monkeypatch
):
    def ask_with_cache(question, **overrides):
        options = tiny_options | overrides
        cached_model = answerme_jax.load("base", **options, captions=6, cache=tmp_path)
        return cached_model.ask(coffee, question)

    expected = model.ask(coffee, "what is in the cup?")
    assert ask_with_cache("what is in the cup?") == expected
    with monkeypatch.context() as patch:
        patch.setattr(Blip, "encode_images", None)
        assert ask_with_cache("what is in the cup?") == expected
    assert ask_with_cache("what is the man doing?") == model.ask(coffee, "what is the man doing?")
    other_captioner = write_blip(tmp_path / "other", seed=1)
    assert (
        ask_with_cache("what is in the cup?", captioner=other_captioner).captions
        != expected.captions
    )


def get_squares(directory, values):
    """Returns the cached or computed squares, and the values that had to be computed."""
    computed_values = []

    def compute(items):
        computed_values.extend(value for _, value in items)
        return [[np.array(value**2)] for _, value in items]

    items = [(CachedImage(np.zeros(1), "digest"), value) for value in values]
    results = DiskCache(directory).get_or_compute("squares", None, items, compute)
    return [square for [square] in results], computed_values


@pytest.mark.parametrize("kept_byte_count", [0, 40, -1])
def test_disk_cache_truncated_file_is_recomputed_and_replaced(tmp_path, kept_byte_count):
    get_squares(tmp_path, [3])
    [path] = tmp_path.rglob("*.npz")
    path.write_bytes(path.read_bytes()[:kept_byte_count])
    assert get_squares(tmp_path, [3, 4]) == ([9, 16], [3, 4])
    assert get_squares(tmp_path, [3, 4]) == ([9, 16], [])


def test_disk_cache_unwritable_directory_returns_results(tmp_path):
    (tmp_path / "file").touch()
    assert get_squares(tmp_path / "file", [3]) == ([9], [3])
