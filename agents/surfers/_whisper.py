"""Loads a Whisper checkpoint into CTranslate2, whose own converter would need PyTorch."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from greenroom.runtime import needs_extra

from ..models import ModelUnavailableError

with needs_extra("video"):
    import huggingface_hub
    import numpy
    import safetensors.numpy
    import tokenizers
    from ctranslate2.specs import WhisperSpec
    from faster_whisper import WhisperModel

_BESIDE_THE_WEIGHTS = ("tokenizer.json", "preprocessor_config.json")


def load(model: str) -> Any:
    """`model` names a checkpoint as Transformers saves it, or one already in CTranslate2's format."""
    try:
        folder = _folder(model)
        if (folder / "model.bin").is_file():
            return WhisperModel(str(folder), device="cpu", compute_type="int8")
        with tempfile.TemporaryDirectory() as converted:
            _spec(folder).save(converted)
            for name in _BESIDE_THE_WEIGHTS:
                shutil.copy(folder / name, converted)
            return WhisperModel(converted, device="cpu", compute_type="int8")
    except Exception as error:  # each of these libraries has errors of its own
        raise ModelUnavailableError(f"{model!r} could not be loaded as a Whisper model: {error}") from error


def _folder(model: str) -> Path:
    if (path := Path(model).expanduser()).is_dir():
        return path
    wanted = ["*.json", "model.safetensors", "model.bin", "vocabulary.txt"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


def _spec(folder: Path) -> Any:
    config, generation = (
        json.loads((folder / name).read_bytes()) for name in ("config.json", "generation_config.json")
    )
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    sides = ("encoder", "decoder")
    spec = WhisperSpec(
        *(config[f"{side}_{size}"] for side in sides for size in ("layers", "attention_heads"))
    )

    def fill(layer: Any, *names: str) -> None:
        """Several projections are stacked into one. That of the keys has no bias."""
        matrices = [weights[f"{name}.weight"] for name in names]
        biases = [
            weights.get(f"{n}.bias", numpy.zeros_like(m[..., 0]))
            for n, m in zip(names, matrices, strict=True)
        ]
        layer.weight, layer.bias = numpy.concatenate(matrices), numpy.concatenate(biases)

    def norm(layer: Any, name: str) -> None:
        layer.gamma, layer.beta = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def attention(block: Any, name: str, *stacks: str) -> None:
        norm(block.layer_norm, f"{name}_layer_norm")
        for layer, stack in zip(block.linear, stacks, strict=True):
            fill(layer, *(f"{name}.{part}_proj" for part in stack.split()))

    for side in sides:
        half, prefix = getattr(spec, side), f"model.{side}"
        half.position_encodings.encodings = weights[f"{prefix}.embed_positions.weight"]
        norm(half.layer_norm, f"{prefix}.layer_norm")
        for index, layer in enumerate(half.layer):
            name = f"{prefix}.layers.{index}"
            attention(layer.self_attention, f"{name}.self_attn", "q k v", "out")
            if side == "decoder":
                attention(layer.attention, f"{name}.encoder_attn", "q", "k v", "out")
            norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
            fill(layer.ffn.linear_0, f"{name}.fc1")
            fill(layer.ffn.linear_1, f"{name}.fc2")
    fill(spec.encoder.conv1, "model.encoder.conv1")
    fill(spec.encoder.conv2, "model.encoder.conv2")
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = weights[
        "model.decoder.embed_tokens.weight"
    ]

    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.register_vocabulary(_vocabulary(folder, config["vocab_size"]))
    spec.validate()
    spec.optimize(quantization="int8")
    return spec


def _vocabulary(folder: Path, size: int) -> list[str]:
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    words = sorted(ids, key=ids.__getitem__)[:size]
    return words + [f"<|{step * 0.02:.2f}|>" for step in range(size - len(words))]  # the timestamps
