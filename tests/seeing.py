"""Tiny real vision-language models with their processors, and rows with images."""

import random

import torch
import transformers as hf
from PIL import Image

from tests import tiny

KINDS = ("idefics3", "qwen3_vl", "gemma3", "llava_onevision")
_TOKENS = {
    "llava_onevision": ["<image>", "<video>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "qwen3_vl": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
_PLACES = {
    "llava_onevision": "<image>",
    "idefics3": "<image>",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
}


class StillQwen3VLProcessor(hf.Qwen3VLProcessor):
    """Without the video processor, which needs a torchvision that torch's CPU build may not have."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **kwargs):
        self.image_token, self.image_token_id = "<|image_pad|>", tokenizer.convert_tokens_to_ids("<|image_pad|>")
        self.video_token, self.vision_start_token, self.vision_end_token = (_TOKENS["qwen3_vl"][i] for i in (3, 1, 2))
        hf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


class StillLlavaOnevisionProcessor(hf.LlavaOnevisionProcessor):
    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, num_image_tokens=None, **kwargs):
        self.num_image_tokens, self.vision_feature_select_strategy = num_image_tokens, "full"
        self.image_token, self.video_token = _TOKENS["llava_onevision"]
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids(_TOKENS["llava_onevision"])
        self.vision_aspect_ratio = "anyres_max_9"
        hf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


for still in (StillQwen3VLProcessor, StillLlavaOnevisionProcessor):
    hf.AutoProcessor.register(type("Unused", (hf.PreTrainedConfig,), {}), still, exist_ok=True)
_PINPOINTS = [[16, 16], [16, 32], [32, 16]]


def tokenizer(kind):
    named = dict(zip(("image_token", "boi_token", "eoi_token"), _TOKENS[kind], strict=False))
    words = tiny.tokenizer(extra_special_tokens=named if kind == "gemma3" else None)
    words.add_tokens(_TOKENS[kind], special_tokens=True)
    return words


def processor(kind, fine):
    """A `fine` one spends more tokens on an image."""
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + _PLACES[kind] + "' }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    shared = {"tokenizer": tokenizer(kind), "chat_template": tiny.CHATML.replace("{{ m.content }}", content)}
    if kind == "idefics3":
        images = hf.Idefics3ImageProcessorPil(
            size={"longest_edge": 16 + 16 * fine}, max_image_size={"longest_edge": 16}
        )
        return hf.Idefics3Processor(images, image_seq_len=4, **shared)
    if kind == "qwen3_vl":
        size = {"shortest_edge": 64, "longest_edge": 400 + 500 * fine}
        return StillQwen3VLProcessor(hf.Qwen2VLImageProcessorPil(size=size, patch_size=4), **shared)
    if kind == "llava_onevision":
        images = hf.LlavaOnevisionImageProcessorPil(size={"height": 16, "width": 16}, image_grid_pinpoints=_PINPOINTS)
        return StillLlavaOnevisionProcessor(images, num_image_tokens=16 if fine else 4, **shared)
    images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    return hf.Gemma3Processor(images, image_seq_length=16 if fine else 4, **shared)


def model(kind, fine):
    torch.manual_seed(fine)
    ids = tokenizer(kind).convert_tokens_to_ids(_TOKENS[kind])
    text = {"vocab_size": tiny.VOCAB + 8, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2 + fine}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 512}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.3}
    own = {"image_token_id": ids[0], "initializer_range": 0.3}
    if kind == "qwen3_vl":
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 16, "deepstack_visual_indexes": [0]}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        own |= {"vision_start_token_id": ids[1], "vision_end_token_id": ids[2], "video_token_id": ids[3]}
    elif kind == "llava_onevision":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4 if fine else 8}
        own |= {"video_token_id": ids[1], "image_grid_pinpoints": _PINPOINTS}
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        own |= (
            {"scale_factor": 2, "pad_token_id": 0} if kind == "idefics3" else {"mm_tokens_per_image": 16 if fine else 4}
        )
        text |= {"sliding_window": 24} if kind == "gemma3" else {}
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **own)
    built = hf.AutoModelForImageTextToText.from_config(config).eval()
    if kind == "gemma3":  # It starts at 0, which would hide the image.
        built.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return built


def save_models(folder):
    for kind in KINDS:
        for fine, name in enumerate((kind, f"{kind}_teacher")):
            for part in (model(kind, fine), processor(kind, fine)):
                part.save_pretrained(folder / name)


def image(seed, size=None):
    rng = random.Random(seed)
    size = size or (rng.randint(16, 40), rng.randint(16, 40))
    return Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))


def rows(counts=(1, 0, 2, 1)):
    """With so many images each."""
    pairs = enumerate(zip(tiny.pairs(len(counts)), counts, strict=True))
    return [
        {"messages": tiny.chat(*pair), "images": [image(9 * i + n) for n in range(count)]} for i, (pair, count) in pairs
    ]
