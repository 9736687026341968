import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file, save_file

import answerme_jax
import pnp
from answerme_jax.evaluation.predict.fingerprints import hash_settings
from pnp import fingerprints, pipeline
from pnp.disk_cache import DiskCache
from tests.support.tiny_gpt import write_gpt2


def compute_digest(options):
    return hash_settings(answerme_jax.load("base", **options, captions=6).settings)


def write_hub_snapshot(cache_directory, name, source, commit):
    """Copies `source` into a hub cache as the main branch of `some/{name}`."""
    repository = cache_directory / f"models--some--{name}"
    shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)


def change_last_weight(directory):
    tensors = load_file(directory / "model.safetensors")
    name = next(name for name in tensors if name.endswith(("fc1.weight", "wo.weight")))
    tensors[name][-1, -1] += 1
    save_file(tensors, directory / "model.safetensors")


def change_vocabulary(directory):
    path = directory / "tokenizer.json"
    path.write_text(path.read_text().replace('cup"', 'mug"'))


def change_config(directory):
    config = json.loads((directory / "config.json").read_text())
    config.get("text_config", config).update(layer_norm_eps=0.1, layer_norm_epsilon=0.1)
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("stage", ["matcher", "captioner", "reader"])
@pytest.mark.slow
def test_settings_digest_follows_contents_and_not_path(model, tiny_options, tmp_path, stage):
    source = tiny_options["reader" if stage == "reader" else "captioner"]
    directory = Path(shutil.copytree(source, tmp_path / "copy"))
    options = tiny_options | {stage: directory}
    digests = [compute_digest(options)]
    assert digests == [hash_settings(model.settings)]
    for change in (change_last_weight, change_vocabulary, change_config):
        change(directory)
        digests.append(compute_digest(options))
    assert len(set(digests)) == 4


def test_settings_digest_swapped_stage_or_new_procedure_differs(model, monkeypatch):
    class CustomMatcher(pnp.Matcher):
        pass

    blip = model.captioner.blip
    changes = [
        {},
        {"matcher": CustomMatcher(blip)},
        {"matcher": pnp.Matcher(blip, [0])},
        {"captioner": pnp.Captioner(blip, pnp.CaptionConfig(views=(pnp.View(10),)))},
        {"reader": replace(model.reader, template=pnp.Template("{captions} {question}"))},
        {"reader": replace(model.reader, captions_per_passage=2)},
    ]
    digests = {hash_settings(replace(model, **change).settings) for change in changes}
    monkeypatch.setattr(pipeline, "DEFAULT_PROCEDURE_VERSION", -1)
    digests.add(hash_settings(replace(model).settings))
    assert len(digests) == len(changes) + 1


def test_settings_hub_snapshot_is_identified_without_reading_weights(
    tiny_options, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def load_snapshot(commit):
        for stage in ("captioner", "reader"):
            write_hub_snapshot(tmp_path, stage, tiny_options[stage], commit)
        return answerme_jax.load("base", captioner="some/captioner", reader="some/reader")

    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "hash_params", None)
        first, second = load_snapshot("a" * 40), load_snapshot("b" * 40)
        for stage, digest in first.settings["fingerprints"].items():
            assert digest != second.settings["fingerprints"][stage]
    assert replace(first, reader=second.reader).settings != first.settings


@pytest.mark.parametrize("reader_class", [pnp.Reader, pnp.GptReader])
def test_reader_fingerprint_replaced_params_ignores_hub_commit(
    tiny_options, tmp_path, monkeypatch, reader_class
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    is_t5 = reader_class is pnp.Reader
    source = tiny_options["reader"] if is_t5 else write_gpt2(tmp_path / "gpt")
    write_hub_snapshot(tmp_path, "reader", source, "a" * 40)
    reader = reader_class.load("some/reader")
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "hash_params", None)
        original = reader.fingerprint

    def scale_params(factor):
        owner = reader.generator if is_t5 else reader
        scaled = replace(owner, params=jax.tree.map(lambda x: factor * x, owner.params))
        return replace(reader, generator=scaled) if is_t5 else scaled

    assert len({original, scale_params(2).fingerprint, scale_params(3).fingerprint}) == 3


def test_disk_cache_one_changed_weight_uses_another_directory(tiny_options, tmp_path):
    directory = Path(shutil.copytree(tiny_options["captioner"], tmp_path / "copy"))

    def get_cache_directory(name):
        return pnp.Blip.load(name, disk_cache=DiskCache(tmp_path / "cache")).disk_cache.directory

    original = get_cache_directory(tiny_options["captioner"])
    assert get_cache_directory(directory) == original
    change_last_weight(directory)
    assert get_cache_directory(directory) != original
