"""Tiny models of architectures that have no fast family. Their templates have the shape of the published ones."""

from importlib.resources import files

import torch
import transformers as hf

from rtwi_train.demo.tiny import train_bpe
from tiny import TEXTS

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "initializer_range": 0.1}
TOWER = {**SHAPE, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
CHATML = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]
QWEN_IMAGES = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
SQUARE = {"size": {"height": 32, "width": 32}}


def _tokenizer(special, plain=(), **named):
    torch.manual_seed(0)
    bpe = train_bpe(TEXTS[1:], special)
    bpe.add_tokens(list(plain))
    return hf.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=special[0], model_specific_special_tokens=named)


def _text(tokenizer, **more):
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    return {**SHAPE, "num_hidden_layers": 2, "num_key_value_heads": 2, "bos_token_id": None, **ids, **more}


def _ids(tokenizer, **tokens):
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _qwen_ids(tokenizer):
    return _ids(tokenizer, **dict(zip(("image", "video", "vision_start", "vision_end"), QWEN_IMAGES, strict=True)))


def _trl_template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def _template(opening, image, closing, prompt, roles="true"):
    return (
        f"{{% for m in messages if {roles} %}}{opening}{{% for part in m.content %}}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}{closing}{{% endfor %}}"
        f"{{{{ '{prompt}' if add_generation_prompt }}}}"
    )


def _chatml(image, **options):
    return _template("<|im_start|>{{ m.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\\n", **options)


def gemma3():
    """A sliding window, attention in both directions within an image, and roles that must alternate."""
    images = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(["<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *images.values()], ["\n\n"], **images)
    tokenizer.bos_token = "<bos>"
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16, "head_dim": 8}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in images.items()}
    config = hf.Gemma3Config(text_config=_text(tokenizer, **layers), vision_config=TOWER, mm_tokens_per_image=4, **ids)
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts at zero
    return model, hf.Gemma3Processor(hf.Gemma3ImageProcessor(**SQUARE), tokenizer, _trl_template("gemma3"), 4)


def internvl():
    """Tiles, whose number depends on the image's shape."""
    images = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = _tokenizer([*CHATML, *images.values(), "<video>"], **images, video_token="<video>")
    config = hf.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=TOWER,
        image_seq_length=4,
        **_ids(tokenizer, image="<IMG_CONTEXT>"),
    )
    parts = hf.GotOcr2ImageProcessor(**SQUARE, max_patches=4), tokenizer, hf.InternVLVideoProcessor()
    return hf.InternVLForConditionalGeneration(config), hf.InternVLProcessor(*parts, 4, _chatml("<IMG_CONTEXT>\\n"))


def glm4v():
    """No token closes a turn: the next role's token ends it."""
    marks = [f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")]
    names = ("image_start", "image_end", "video_start", "video_end")
    tokenizer = _tokenizer(
        ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|image|>", "<|video|>", *marks]
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = hf.Glm4vConfig(
        text_config=_text(tokenizer, rope_parameters=rope),
        vision_config={"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
        **_ids(tokenizer, image="<|image|>", video="<|video|>", **dict(zip(names, marks, strict=True))),
    )
    template = _template("<|{{ m.role }}|>\n", f"{marks[0]}<|image|>{marks[1]}", "", "<|assistant|>\\n")
    parts = hf.Glm4vImageProcessor(), tokenizer, hf.Glm4vVideoProcessor()
    return hf.Glm4vForConditionalGeneration(config), hf.Glm4vProcessor(*parts, template)


def qwen2_vl():
    tokenizer = _tokenizer([*CHATML, *QWEN_IMAGES])
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = hf.Qwen2VLConfig(
        text_config=_text(tokenizer, rope_parameters=rope),
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        **_qwen_ids(tokenizer),
    )
    parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    return hf.Qwen2VLForConditionalGeneration(config), hf.Qwen2VLProcessor(*parts, _trl_template("qwen2_5_vl"))


def onevision():
    """Tiles that are cut to the image's shape. This template also drops the system turn."""
    tokenizer, grids = _tokenizer([*CHATML, "<image>", "<video>"]), [[32, 32], [32, 64], [64, 32], [64, 64]]
    config = hf.LlavaOnevisionConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config={**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False},
        image_grid_pinpoints=grids,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    images = hf.LlavaOnevisionImageProcessor(**SQUARE, image_grid_pinpoints=grids)
    template = _chatml("<image>\\n", roles="m.role != 'system'")
    processor = hf.LlavaOnevisionProcessor(images, tokenizer, hf.LlavaOnevisionVideoProcessor(), 16, "full", template)
    return hf.LlavaOnevisionForConditionalGeneration(config), processor


def qwen3_5():
    """Recurrent layers, and a call syntax of its own, which trl can parse."""
    markup = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_response>", "</tool_response>"]
    tokenizer = _tokenizer([*CHATML, *QWEN_IMAGES], markup)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    linear = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layers = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "rope_parameters": rope}
    config = hf.Qwen3_5Config(
        text_config=_text(tokenizer, **layers, **linear),
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32},
        **_qwen_ids(tokenizer),
    )
    parts = hf.Qwen2VLImageProcessor(patch_size=16), tokenizer, hf.Qwen3VLVideoProcessor()
    return hf.Qwen3_5ForConditionalGeneration(config), hf.Qwen3VLProcessor(*parts, _trl_template("qwen3_5_nothink"))


BUILDERS = {build.__name__: build for build in (gemma3, internvl, glm4v, qwen2_vl, onevision, qwen3_5)}
