"""Download a SmolLM2 model and write it as an f16 GGUF file for llama.cpp.

llama.cpp's own converter needs PyTorch, which is far larger than the model.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

Json = dict[str, Any]
Tensor = NDArray[np.float32]


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Read a safetensors file directly, because NumPy has no bfloat16."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} is {entry['dtype']}, expected BF16")
            start, end = entry["data_offsets"]
            file.seek(data_start + start)
            # A bfloat16 is the upper half of a float32.
            halves = np.frombuffer(file.read(end - start), dtype="<u2")
            floats = (halves.astype(np.uint32) << 16).view(np.float32)
            yield name, floats.reshape(entry["shape"])


def interleave_halves(weights: Tensor, heads: int) -> Tensor:
    """Reorder each head's rows for llama.cpp's rotary embedding.

    It pairs neighbouring rows, where Transformers pairs a head's two halves.
    """
    rows, columns = weights.shape
    halves = weights.reshape(heads, 2, rows // heads // 2, columns)
    return halves.transpose(0, 2, 1, 3).reshape(rows, columns)


def add_architecture(writer: gguf.GGUFWriter, config: Json) -> None:
    heads = config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, config: Json, tokenizer: Json) -> None:
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {added["content"] for added in tokenizer["added_tokens"]}
    types = [
        gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL
        for token in tokens
    ]
    # Newer tokenizer files store a merge as a pair, older ones as "left right".
    merges = [
        " ".join(merge) if isinstance(merge, list) else merge
        for merge in tokenizer["model"]["merges"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    # The chat template writes the opening token itself.
    writer.add_add_bos_token(False)


def add_weights(writer: gguf.GGUFWriter, config: Json, path: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in read_tensors(path):
        if name.endswith("q_proj.weight"):
            weights = interleave_halves(weights, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weights = interleave_halves(weights, config["num_key_value_heads"])
        # llama.cpp needs the one-dimensional norm weights in f32.
        dtype = np.float32 if weights.ndim == 1 else np.float16
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, weights.astype(dtype))


def convert(source: Path, output: Path) -> None:
    config = read_json(source / "config.json")
    writer = gguf.GGUFWriter(output, arch="llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config, read_json(source / "tokenizer.json"))
    add_weights(writer, config, source / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model's name on huggingface.co")
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    parser.add_argument("--cache", type=Path, help="the folder for downloads")
    args = parser.parse_args()

    source = snapshot_download(
        args.model,
        cache_dir=args.cache,
        allow_patterns=["config.json", "tokenizer.json", "model.safetensors"],
    )
    convert(Path(source), args.output)


if __name__ == "__main__":
    main()
