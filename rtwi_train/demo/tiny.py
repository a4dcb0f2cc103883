"""A real Qwen3-VL that is small enough to train from nothing on two CPU cores."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn
from transformers import (
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)
from trl.chat_template_utils import qwen3_vl_chat_template

from rtwi_train.models.families.qwen import Qwen3VL


def train_bpe(texts: Iterable[str], special_tokens: list[str], size: int = 512) -> Tokenizer:
    """A byte-level BPE that splits only around numbers, so that a fixed phrase can become one token."""
    tokenizer = Tokenizer(models.BPE())
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    numbers = pre_tokenizers.Split(Regex(r"\b\d+\b"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([numbers, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=bytewise.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def tiny_qwen3_vl(
    texts: Iterable[str], width: int = 64, layers: int = 2, vision_width: int = 32
) -> tuple[Qwen3VLForConditionalGeneration, Qwen3VLProcessor]:
    """A randomly initialised model and its processor, with a tokenizer trained on `texts`."""
    bpe = train_bpe(texts, ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *Qwen3VL.placeholders])
    bpe.add_tokens([*Qwen3VL.markup, "<tool_response>", "</tool_response>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    images = Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    processor = Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), qwen3_vl_chat_template)
    sections = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}  # transformers assumes the last; vLLM reads it
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, **sections},
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={
            "depth": 1,
            "hidden_size": vision_width,
            "intermediate_size": 2 * vision_width,
            "num_heads": 2,
            "out_hidden_size": width,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=processor.vision_start_token_id,
        vision_end_token_id=processor.vision_end_token_id,
    )
    model = Qwen3VLForConditionalGeneration(config)
    # transformers' initial scale suits layers a hundred times wider; at this width it learns several times slower.
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
    nn.init.normal_(model.model.visual.pos_embed.weight, std=0.3)
    return model, processor
