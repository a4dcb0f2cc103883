"""Tiny real models, questions, and scripted traces."""

import json
from dataclasses import replace
from importlib.resources import files
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessor,
    Idefics3Processor,
    PreTrainedTokenizerFast,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3Config,
    Qwen3ForCausalLM,
)

from rtwi_train import ColdStartConfig, ColdStartTrainer, Question, RTAPConfig, RTAPTrainer, RTWIConfig, RTWITrainer
from rtwi_train.backends.plain import PlainBackend
from rtwi_train.backends.sampling import Sample
from rtwi_train.backends.shared_prefix.backend import SharedPrefixBackend
from rtwi_train.core.sampling import Sampling
from rtwi_train.demo.tiny import tiny_qwen3_vl, train_bpe
from rtwi_train.models.families.qwen import Qwen, Qwen3VL
from rtwi_train.models.families.qwen35 import Qwen35
from rtwi_train.models.loading import load_family, load_model
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.sampler import Sampler

BACKENDS = {"shared_prefix": SharedPrefixBackend, "plain": PlainBackend}
TEXTS = [Qwen3VL.write_zooms([[0, 0, 500, 500]]), 'image_zoom_in_tool {"bbox_2d": [0, 0, 500, 500]}']
TEXTS.append("What is it? \\boxed{A}")
QWEN_TEXTS = [text.replace("<tool_call>", "").replace("</tool_call>", "") for text in TEXTS]
SETTINGS = {
    "system_prompt": "Look.",
    "describe_tools": False,
    "min_pixels": 64 * 64,  # a full tile, the least that SmolVLM's stock processor makes
    "max_pixels": 128 * 128,
    "crop_min_pixels": 64 * 64,
    "crop_max_pixels": 96 * 96,
    "max_turns": 4,
    "max_completion_length": 600,
}


def qwen():
    torch.manual_seed(0)
    return tiny_qwen3_vl(QWEN_TEXTS)


def thinking():
    model, processor = qwen()
    opening = "{{- '<|im_start|>assistant\\n' }}"
    assert processor.chat_template.count(opening) == 1
    processor.chat_template = processor.chat_template.replace(opening, "{{- '<|im_start|>assistant\\n<think>\\n' }}")
    return model, processor


def qwen25():
    like, _ = qwen()
    bpe = train_bpe(QWEN_TEXTS, ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *Qwen3VL.placeholders])
    bpe.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    template = (files("trl") / "chat_templates" / "qwen2_5_vl.jinja").read_text()
    parts = Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor()
    shape = {"hidden_size": 128, "intermediate_size": 64, "initializer_range": 0.1}
    text = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None}
    text |= {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "window_size": 56, "fullatt_block_indexes": [1]}
    config = Qwen2_5_VLConfig(
        text_config={**shape, **text, "rope_parameters": rope},
        vision_config={**shape, **vision, "hidden_size": 32},
        **{name: value for name, value in vars(like.config).items() if name.endswith("_token_id")},
    )
    return Qwen2_5_VLForConditionalGeneration(config), Qwen2_5_VLProcessor(*parts, chat_template=template)


def smol():
    torch.manual_seed(0)
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|im_start|>", "<pad>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    bpe = train_bpe(TEXTS[1:], special + tiles)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end_of_utterance>", pad_token="<pad>")
    tokenizer.bos_token = "<|im_start|>"
    images = Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    template = (files("trl") / "chat_templates" / "smolvlm.jinja").read_text()
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "initializer_range": 0.1}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = Idefics3Config(
        text_config={**shape, **text, "pad_token_id": tokenizer.pad_token_id},
        vision_config={**shape, "num_hidden_layers": 1, "image_size": 64, "patch_size": 16},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return Idefics3ForConditionalGeneration(config), processor


def text():
    like, processor = qwen()
    processor.tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text()
    shape = {
        name: value for name, value in vars(like.config.text_config).items() if "rope" not in name and name[0] != "_"
    }
    return Qwen3ForCausalLM(Qwen3Config(**shape | {"initializer_range": 0.1})), processor.tokenizer


def relative_of_qwen(model_type, texts=QWEN_TEXTS, template=None, **text):
    """Another architecture with the shapes, tokenizer and processor of the tiny Qwen3-VL."""
    torch.manual_seed(0)
    like, processor = tiny_qwen3_vl(texts)
    if template:
        processor.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    config = {name: value for name, value in like.config.to_dict().items() if name != "model_type"}
    config["text_config"] |= text
    if model_type.startswith("qwen3_5"):  # it has no DeepStack, whose weights vLLM would look for
        config["vision_config"]["deepstack_visual_indexes"] = []
    del config["text_config"]["model_type"], config["vision_config"]["model_type"]
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **config))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a long memory. As initialised, a state forgets its prompt within a few tokens
            parameter.data.uniform_(-6, -2)
        elif parameter.dim() > 1 and "patch_embed" not in name:
            parameter.data.normal_(std=parameter.size(-1) ** -0.5)
        else:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model, processor


XML_TEXTS = [Qwen35.write_zooms([[0, 0, 500, 500]])[len("<tool_call>") : -len("</tool_call>")], TEXTS[-1]]
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        **{"mrope_section": [4, 2, 2], "mrope_interleaved": True},
    },
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def qwen35():
    return relative_of_qwen("qwen3_5", XML_TEXTS, "qwen3_5_nothink", **HYBRID)


def qwen35_moe():
    shape = {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 16}
    return relative_of_qwen("qwen3_5_moe", XML_TEXTS, "qwen3_5_nothink", **shape)


def qwen_moe():
    return relative_of_qwen("qwen3_vl_moe", **EXPERTS)


BUILDERS = {build.__name__: build for build in (text, qwen, thinking, qwen25, smol, qwen35, qwen35_moe, qwen_moe)}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def questions(count=2):
    sizes = [(256, 256), (320, 128), (64, 200), (128, 128)]
    return [
        Question(f"q{n}", noise(*sizes[n % 4], seed=n), "What is it?" + " Say." * n, "A", boxes=[[8, 8, 56, 72]])
        for n in range(count)
    ]


def text_questions(count):
    return [{"question": question.question, "answer": "A", "id": question.id} for question in questions(count)]


def save_models(builders, root):
    """Each builder's model and processor in a folder, by name."""
    for name, build in builders.items():
        for part in build():
            part.save_pretrained(root / name)
    return {name: str(root / name) for name in builders}


def load(folder, tools=(), backend="shared_prefix", **settings):
    family = load_family(folder)
    model = load_model(folder, "float32").requires_grad_(False)
    return BACKENDS[backend](model, family), Environment.load(family, None, tools, SETTINGS | settings)


def call(family, name="image_zoom_in_tool", **arguments):
    if family.config.model_type.startswith("qwen3_5"):
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    if isinstance(family, Qwen):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    return f"{name} {json.dumps(arguments)}"


def turn_ids(family, text):
    return [*family.tokens.text(text, family.markup), family.end_of_turn_id]


def say(episode, family, text):
    """Play one turn, with entropies that depend only on its tokens."""
    ids = turn_ids(family, text)
    return episode.take_turn(Sample(ids, [[(token * 7 + len(ids)) % 23 / 10, 0, 0, 0] for token in ids]))


def scripts(family):
    """Uneven on purpose: no zoom; one crop; two calls, then a crop of a crop; a bad call."""
    half, strip, inner = [0, 0, 500, 500], [100, 0, 1000, 300], {"bbox_2d": [0, 0, 300, 900], "img_idx": 1}
    if family.boxes_in_pixels:
        half, strip, inner = [0, 0, 50, 50], [10, 0, 200, 20], {"bbox_2d": [0, 0, 20, 90]}
    return [
        ["\\boxed{A}"],
        [call(family, bbox_2d=half), "It is \\boxed{B}"],
        [
            call(family, bbox_2d=strip) + "\n" + call(family, bbox_2d=half),
            call(family, **inner),
            "Surely it is \\boxed{A}",
        ],
        [call(family, bbox_2d=[9, 9, 1, 1]), "No idea"],
    ]


def begin(environment, asked, size):
    return [[Episode(prompt, idx) for idx in range(size)] for prompt in map(environment.prompt, asked)]


def scripted_groups(environment, asked, unanimous=()):
    groups = begin(environment, asked, 4)
    for question, group in zip(asked, groups, strict=True):
        for episode, script in zip(group, scripts(environment.family), strict=True):
            for text in [*script[:-1], "\\boxed{A}"] if question.id in unanimous else script:
                if not episode.trace.stop_reason:
                    say(episode, environment.family, text)
    return groups


def forced(family, script=None):
    """Inside, the real engines draw scripted turns, which they measure as they would any. `script` takes an idx."""
    request, script = Episode.request, script or (lambda idx: scripts(family)[idx % 4])

    def scripted(episode, watch=None):
        text = script(episode.trace.idx)[len(episode.trace.turns)]
        return replace(request(episode, watch), script=turn_ids(family, text))

    return mock.patch.object(Episode, "request", scripted)


def sample(backend, environment, asked, size, sampling=None, batch_size=64):
    groups = Sampler(environment, backend.engine, sampling or Sampling(), batch_size).sample(asked, size)
    return sorted(groups, key=lambda group: group[0].trace.qid)


def logps(trainer, episodes):
    return trainer.backend.score(episodes, trainer.model).logps


class ScriptedTrainer(RTWITrainer):
    """The real trainer on fixed traces."""

    unanimous = broken = ()

    def sample_groups(self, asked):
        groups = scripted_groups(self.environment, asked, self.unanimous)
        return [[] if question.id in self.broken else group for question, group in zip(asked, groups, strict=True)]


class CollapsingTrainer(ScriptedTrainer):
    """Its traces stop zooming once this many steps are done."""

    fault = 5

    def sample_groups(self, asked):
        if self.state.global_step < self.fault:
            return super().sample_groups(asked)
        groups = begin(self.environment, asked, 4)
        for episode in (episode for group in groups for episode in group):
            say(episode, self.environment.family, "\\boxed{A}")
        return groups


STEP = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "shuffle_dataset": False,
    "disable_tqdm": True,
    "bf16": False,
    "use_cpu": True,
    "activation_checkpointing": False,
}


def scripted_trainer(folder, out, count=2, unanimous=(), **options):
    args = RTWIConfig(output_dir=str(out), **{**SETTINGS, **STEP, **options})
    trainer = ScriptedTrainer(folder, args, questions(count))
    trainer.unanimous = unanimous
    wake_lora(trainer.model)
    return trainer


class ScriptedRTAPTrainer(RTAPTrainer):
    """On fixed cycles: right at once; wrong, then right with a crop; wrong twice; right, and asking for more."""

    def sample_groups(self, asked):
        family, groups = self.environment.family, begin(self.sampler.environment, asked, 4)
        zoom = [call(family, bbox_2d=[0, 0, 500, 500])] if family.reads_images else []
        a, b, c = (f"\\boxed{{{letter}}}" for letter in "ABC")
        for group in groups:
            replies = [[a], [b + "<again>", *zoom, a], [c + " <again>", *zoom, b], [a + "<again>"]]
            for episode, own in zip(group, replies, strict=True):
                for reply in own:
                    say(episode, family, reply)
        return groups


def rtap_trainer(folder, out, rows=None, **options):
    options = {**SETTINGS, **STEP, "confidence_pretraining_steps": 0, **options}
    args = RTAPConfig(output_dir=str(out), columns=["image=none"] if rows else None, **options)
    trainer = ScriptedRTAPTrainer(folder, args, rows or questions(2))
    wake_lora(trainer.model)
    return trainer


def variety(group):
    """Gives a random model something to learn."""
    return [sum(trace.token_ids) % 97 / 20 for trace in group]


def sampling_trainer(folder, out, asked=None, terms=(variety,), **options):
    args = RTWIConfig(output_dir=str(out), **{**SETTINGS, **STEP, "max_turn_tokens": 5, **options})
    return RTWITrainer(folder, args, asked or questions(6), reward_terms=terms)


def wake_lora(model, size=0.05):
    """A new adapter has B = 0, which would make every gradient of A zero."""
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name and ".default" in name:
            parameter.data = size * torch.randn(parameter.shape, generator=generator)


def trainable(model):
    return {name: value.detach().clone() for name, value in model.named_parameters() if value.requires_grad}


def gradients(model):
    return {name: value.grad for name, value in model.named_parameters() if value.requires_grad}


def update_of(trainer):
    before = trainable(trainer.model)
    trainer.train()
    return {name: value - before[name] for name, value in trainable(trainer.model).items()}


def assert_close(ours, theirs, tolerance=1e-4):
    """Each tensor agrees, relative to its own size. Those that are zero but for rounding are held to the others'."""
    assert ours.keys() == theirs.keys()
    largest = max(value.norm() for value in theirs.values())
    assert largest > 0
    for name, value in theirs.items():
        assert (ours[name] - value).norm() <= tolerance * max(value.norm(), 1e-2 * largest), name


def stock_image_inputs(processor, pictures):
    """What the model's own processor makes of images that are already at their final size."""
    images = [picture.image for picture in pictures]
    if "image_grid_thw" in processor.image_processor.model_input_names:
        return dict(processor.image_processor(images, do_resize=False, return_tensors="pt"))
    return dict(processor.image_processor([images], do_resize=False, return_tensors="pt"))


def plain_logits(model, processor, episode):
    """The logits before each sampled token, from an ordinary forward pass over one whole trace."""
    ids = torch.tensor([episode.prompt.ids + episode.suffix.ids])
    pictures = episode.prompt.pictures + episode.suffix.pictures
    inputs = stock_image_inputs(processor, pictures) if pictures else {}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == processor.image_token_id).int()
    logits = model(input_ids=ids, **inputs, use_cache=False).logits[0]
    return logits[torch.tensor(episode.sampled) + len(episode.prompt) - 1]


def plain_logps(model, processor, episode):
    logps = plain_logits(model, processor, episode).log_softmax(-1)
    return logps[range(len(logps)), episode.trace.token_ids]


def write_questions(path, asked):
    with path.open("w") as file:
        for question in asked:
            question.image.save(path.parent / f"{question.id}.png")
            print(json.dumps({**vars(question), "image": f"{question.id}.png"}), file=file)


def teach_to_guess(root, build=qwen):
    asked = [Question(f"q{n}", noise(128, 128, n), "What is it?", "A", boxes=[[0, 0, 64, 64]]) for n in range(4)]
    write_questions(root / "questions.jsonl", asked)
    boxes = [[0, 0, 64, 64], [0, 0, 64, 64], [0, 64, 64, 128]]
    lessons = [replace(asked[n % 4], id=str(n), answer="AAABC"[n % 5], boxes=[boxes[n % 3]]) for n in range(60)]
    options = {**SETTINGS, "max_pixels": 64 * 64, "max_turn_tokens": 24, "use_peft": False, "learning_rate": 6e-3}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "activation_checkpointing": False}
    args = ColdStartConfig(
        output_dir=str(root / "model"), max_steps=60, per_device_train_batch_size=6, **options, **quiet
    )
    model, processor = build()
    trainer = ColdStartTrainer(model, args, lessons, processor)
    trainer.train()
    trainer.save_model()
    return root
