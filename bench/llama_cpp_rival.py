"""Runs a published Llama-style checkpoint in llama.cpp. It needs the extra `bench-llama`, which builds that for this CPU."""

import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file

KINDS = {16: gguf.GGMLQuantizationType.BF16, 8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}


def _write(checkpoint: Path, bits: int, path: Path) -> None:
    """Every matrix gets the same width, the embedding too, as in `shapescript.quantize`."""
    settings, writer = json.loads((checkpoint / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    head = settings["hidden_size"] // settings["num_attention_heads"]
    for add, key in (
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_vocab_size, "vocab_size"),
    ):
        add(settings[key])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings["num_hidden_layers"])
    for key, tensor in load_file(checkpoint / "model.safetensors").items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, and not the halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        kind = KINDS[bits] if tensor.dim() == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(key, [".weight"]), gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, checkpoint: Path, bits: int, folder: Path, window: int) -> None:
        _write(checkpoint, bits, path := folder / f"{bits}.gguf")
        self.bytes = path.stat().st_size
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = window, *[torch.get_num_threads()] * 2
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(window, 0, 1)

    def advance(self, ids: list[int], start: int, scored: int = 1) -> np.ndarray:
        """Gives the scores after each of the last `scored` tokens."""
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, start + i, 1, 0
            batch.logits[i] = i >= len(ids) - scored
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama.cpp failed with the status {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (scored, self.vocabulary))

    def generate(self, prompt: torch.Tensor, count: int) -> None:
        ids, seen = prompt.tolist(), 0
        for _ in range(count):
            ids, seen = [int(self.advance(ids, seen).argmax())], seen + len(ids)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.tensor(self.advance(ids.tolist(), 0, len(ids)))
