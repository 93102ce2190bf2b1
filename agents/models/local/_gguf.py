"""Converts a small model from safetensors to 8-bit GGUF, without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from greenroom.runtime import needs_extra

with needs_extra("local"):
    import gguf
    import numpy as np
    from gguf.utility import LocalTensor, SafetensorsLocal

Weights = np.typing.NDArray[np.float32]

_Q8 = gguf.GGMLQuantizationType.Q8_0
_FLOATS = {
    "BF16": gguf.GGMLQuantizationType.BF16,
    "F16": gguf.GGMLQuantizationType.F16,
    "F32": gguf.GGMLQuantizationType.F32,
}
# By model type: llama.cpp's architecture, its name for the pre-tokenizer, and that one's steps.
_LAYOUTS = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm", ["Digits", "ByteLevel"]),
    "granitemoehybrid": (gguf.MODEL_ARCH.GRANITE, "dbrx", ["Split", "ByteLevel"]),
}


class Checkpoint:
    """A SmolLM2 or dense Granite 4 folder. Others raise ValueError, which takes no weights to tell."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = config = self._read("config.json")
        self._tokenizer = self._read("tokenizer.json")
        steps = (self._tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
        layout = _LAYOUTS.get(config.get("model_type", ""))
        unusual = any(map(config.get, ("num_local_experts", "rope_scaling", "attention_bias", "mlp_bias")))
        if (
            not layout
            or unusual
            or "mamba" in config.get("layer_types", ())
            or [s["type"] for s in steps] != layout[2]
        ):
            raise ValueError(
                f"This {config.get('model_type')!r} model cannot be converted: only SmolLM2 and dense "
                "Granite 4 can. Name a GGUF build of it instead."
            )
        self._architecture, self._pre_tokenizer, _ = layout

    def convert(self, target: Path) -> None:
        tensors: dict[str, LocalTensor] = {}
        for file in sorted(self._folder.glob("*.safetensors")):
            tensors |= SafetensorsLocal(file).tensors
        if not tensors:
            raise ValueError(f"{self._folder} has no .safetensors file.")
        writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[self._architecture])
        self._add_dimensions(writer)
        self._add_vocabulary(writer)
        names = gguf.get_tensor_name_map(self._architecture, self._config["num_hidden_layers"])
        with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
            for name in progress.track(tensors, description="Converting the model (once)"):
                for part, weights in self._rearranged(name, _decode(tensors[name])):
                    known = names.get_name(part, try_suffixes=[".weight"])
                    if known is None:
                        raise ValueError(f"The model has a tensor that cannot be converted: {name}.")
                    if weights.ndim == 1:
                        writer.add_tensor(known, weights)
                    else:
                        writer.add_tensor(known, gguf.quantize(weights, _Q8), raw_dtype=_Q8)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()

    def _read(self, name: str) -> Any:
        if not (self._folder / name).is_file():
            raise ValueError(f"{self._folder} has neither a GGUF file nor the {name} of a model to convert.")
        return json.loads((self._folder / name).read_bytes())

    def _add_dimensions(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config.get("shared_intermediate_size") or config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
        if self._architecture == gguf.MODEL_ARCH.GRANITE:
            writer.add_embedding_scale(config["embedding_multiplier"])
            writer.add_attention_scale(config["attention_multiplier"])
            writer.add_residual_scale(config["residual_multiplier"])
            writer.add_logit_scale(config["logits_scaling"])

    def _add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        size = self._config["vocab_size"]
        tokens, kinds = [f"[unused {id}]" for id in range(size)], [gguf.TokenType.UNUSED] * size
        for text, id in self._tokenizer["model"]["vocab"].items():
            tokens[id], kinds[id] = text, gguf.TokenType.NORMAL
        for added in self._tokenizer["added_tokens"]:
            tokens[added["id"]] = added["content"]
            kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        special = gguf.SpecialVocab(self._folder, load_merges=True)
        special.add_special_token.setdefault("bos", False)
        special.add_to_gguf(writer, quiet=True)

    def _rearranged(self, name: str, weights: Weights) -> Iterator[tuple[str, Weights]]:
        """A tensor as Llama would name it and as llama.cpp lays it out."""
        if "q_proj" in name or "k_proj" in name:
            # Each head stores all first halves of its rotary pairs and then all second halves.
            half = self._config["hidden_size"] // self._config["num_attention_heads"] // 2
            yield name, weights.reshape(-1, 2, half, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        elif "shared_mlp.input_linear" in name:
            for half_name, half_weights in zip(("gate", "up"), np.split(weights, 2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{half_name}_proj"), half_weights
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weights


def _decode(tensor: LocalTensor) -> Weights:
    if tensor.dtype not in _FLOATS:
        raise ValueError(f"Weights of type {tensor.dtype} cannot be converted.")
    return gguf.dequantize(np.asarray(tensor.mmap_bytes()), _FLOATS[tensor.dtype]).reshape(tensor.shape)
