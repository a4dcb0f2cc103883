"""The baseline: trl's own trainers, and transformers' `generate`.

It gets our zoom tool and resizing, so that both sides see the same pixels, and decodes an image once for its group.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from bench.meter import Meter, grpo_options, lora_model, now, peak_megabytes, shared_options
from bench.workload import QUESTION, Workload, dtype_name
from rtwi_train import grade
from rtwi_train.backends.sampling import Sample
from rtwi_train.data.images import question_image
from rtwi_train.models.families.base import message, text_part
from rtwi_train.models.families.smolvlm import SmolVLM
from rtwi_train.models.loading import load_model
from rtwi_train.rollout import zoom
from rtwi_train.rollout.environment import SourceImage
from rtwi_train.rollout.episode import Episode
from rtwi_train.training.demonstrations import Demonstrations, Script

# SmolVLM has no tool syntax, so trl is taught the one that rtwi-train uses.
_SMOL_CALLS = (
    "{% for each in message.tool_calls %}{{each.function.name}} {{each.function.arguments|tojson}}{% endfor %}"
)
_SMOL_RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "Assistant:",
    "fields": {
        "tool_calls": {
            "open": "image_zoom_in_tool ",
            "close": "<end_of_utterance>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "image_zoom_in_tool", "arguments": "{content}"}},
        },
        "content": {"close": "<end_of_utterance>", "content": "text"},
    },
}


def grpo(work: Workload, micro_batch: int) -> dict[str, Any]:
    trainer = grpo_trainer(work, micro_batch)
    draw = trainer.model.generate

    def generate(input_ids: Tensor, **kwargs: Any) -> Tensor:
        forcing = _forcing(next_turns(work, trainer), input_ids.size(1))
        return draw(input_ids=input_ids, logits_processor=[forcing], **kwargs)

    trainer.model.generate = generate
    meter = Meter(work, trainer.model)
    trainer._generate = meter.as_rollout(trainer._generate)
    return meter.run(trainer)


def best_micro_batch(work: Workload, memory_share: float) -> int:
    """By the time of a trace's forward and backward pass. A CPU gives up once that has plainly started to rise."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(memory_share)
    trainer, rows = grpo_trainer(work, 1), work.episodes(work.batch) * work.questions
    if work.checkpointing:
        trainer.model.activation_checkpointing_enable()

    def seconds_a_row(episodes: list[Episode]) -> float:
        ids, mask = (each.to(trainer.args.device) for each in _padded(episodes, "left"))
        images = [[picture.image for picture in each.prompt.pictures + each.suffix.pictures] for each in episodes]
        started, longest = now(), max(len(each.suffix) for each in episodes)
        model = trainer.model.train()
        trainer._get_per_token_logps_and_entropies(model, ids, mask, longest, None, True, images=images)[
            0
        ].sum().backward()
        return (now() - started) / len(episodes)

    seconds_a_row(work.episodes(0)[:1])
    times: dict[int, float] = {}
    for size in (size for size in range(1, len(rows) + 1) if len(rows) % size == 0):
        try:
            times[size] = seconds_a_row(rows[:size])
            if on_gpu or times[size] * size < 3:  # that pass was cold, which matters unless it is long
                times[size] = min(times[size], *(seconds_a_row(rows[:size]) for _ in range(3)))
        except torch.OutOfMemoryError:
            break
        if not on_gpu and times[size] > 1.02 * min(times.values()):
            break
    return min(times, key=times.__getitem__)


def sft(work: Workload, micro_batch: int) -> dict[str, Any]:
    processor, asked = stock_processor(work), work.asked()
    lessons = Demonstrations(work.environment, [Script(question) for question in asked])

    def collate(rows: list[dict[str, int]]) -> dict[str, Tensor]:
        episodes = [lessons[row["number"]] for row in rows]
        inputs = stock_inputs(processor, episodes, "right")
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, episode in enumerate(episodes):
            labels[row, torch.tensor(episode.sampled) + len(episode.prompt)] = torch.tensor(episode.trace.token_ids)
        return {**inputs, "labels": labels}

    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": work.questions // micro_batch}
    as_given = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False, "max_length": None}
    args = SFTConfig(
        **shared_options(work), **sizes, **as_given, max_steps=1 + work.repeats, train_sampling_strategy="sequential"
    )
    model, numbers = lora_model(work), Dataset.from_dict({"number": range(len(asked))})
    return Meter(work, model).run(SFTTrainer(model, args, collate, numbers, processing_class=processor))


@torch.no_grad()
def evaluation(work: Workload, micro_batch: int) -> dict[str, Any]:
    """A question's traces go through `generate` together, once a turn. Nothing is graded, voted on or written."""
    started, logprobs = now(), []
    model = load_model(work.model, dtype_name(), device_map="cuda" if torch.cuda.is_available() else "cpu")
    processor, end = stock_processor(work), work.family.end_of_turn_id
    for question in work.asked()[work.batch : -work.batch]:
        episodes = work.begin(question)
        for turns in zip(*(work.script(int(question.id), idx) for idx in range(work.group_size)), strict=True):
            inputs = {name: value.to(model.device) for name, value in stock_inputs(processor, episodes, "left").items()}
            raw: list[Tensor] = []
            forcing = _forcing(list(turns), inputs["input_ids"].size(1), raw.append)
            limits = {"max_new_tokens": max(map(len, turns)), "eos_token_id": end, "pad_token_id": end}
            model.generate(**inputs, **limits, do_sample=True, top_k=0, logits_processor=[forcing])
            for episode, turn, own in zip(episodes, turns, torch.stack(raw, 1).tolist(), strict=True):
                episode.take_turn(Sample(turn, tempered=own[: len(turn)]))
        logprobs += [episode.sampler_logprobs for episode in episodes]
    return {
        "seconds": {"total": (now() - started) / work.repeats},
        "peak_mb": peak_megabytes(),
        "check": np.concatenate(logprobs),
    }


def next_turns(work: Workload, trainer: GRPOTrainer) -> list[list[int]]:
    """What each of the trainer's traces must draw now. It moves them on by a turn."""
    turns = []
    for row, environment in enumerate(trainer.environments):
        turns.append(work.script(environment.number, row % work.group_size)[environment.turn])
        environment.turn += 1
    return turns


def grpo_trainer(work: Workload, micro_batch: int, **options: Any) -> Any:
    """trl's trainer with our zoom tool. The caller steers its sampling."""
    asked, environment = work.asked(), work.environment
    source = lru_cache(2 * work.batch)(lambda number: SourceImage(environment, question_image(asked[number])))

    class Zoom:
        def reset(self, number: int, **_: Any) -> None:
            self.number, self.turn = number, 0

        def image_zoom_in_tool(self, bbox_2d: list[float], label: str = "", img_idx: int = 0) -> list[dict[str, Any]]:
            own = source(self.number)
            return [{"type": "image", "image": own.picture(zoom.image_zoom_in_tool([own.view], bbox_2d)).image}]

        image_zoom_in_tool.__doc__ = zoom.image_zoom_in_tool.__doc__
        del image_zoom_in_tool.__annotations__["return"]  # it would go into the prompt

    def with_prompts(rows: dict[str, list[int]]) -> dict[str, Any]:
        images = [{"type": "image", "image": source(number).overview.image} for number in rows["number"]]
        system = message("system", text_part(work.settings.system_prompt))
        return {**rows, "prompt": [[system, message("user", image, text_part(QUESTION))] for image in images]}

    def correct(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
        return [float(grade(each[-1]["content"], "A")) for each in completions]

    accumulation = work.questions * work.group_size // micro_batch
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": accumulation}
    args = GRPOConfig(
        **grpo_options(work), **sizes, **options, max_completion_length=work.settings.max_completion_length
    )
    rows, model = Dataset.from_dict({"number": range(len(asked))}).with_transform(with_prompts), lora_model(work)
    processor = stock_processor(work)
    processor.image_processor.do_resize = True  # trl tries the chat template on an image of 8 pixels
    trainer = GRPOTrainer(model, correct, args, rows, processing_class=processor, environment_factory=Zoom)
    processor.image_processor.do_resize = False
    return trainer


def _forcing(turns: list[list[int]], start: int, keep: Callable[[Tensor], None] | None = None) -> Callable[..., Tensor]:
    def force(ids: Tensor, scores: Tensor) -> Tensor:
        tokens = ids.new_tensor([[turn[min(ids.size(1) - start, len(turn) - 1)]] for turn in turns])
        if keep:
            keep(scores.log_softmax(-1).gather(-1, tokens)[:, 0])
        return torch.full_like(scores, -torch.inf).scatter_(-1, tokens, 0)

    return force


def stock_processor(work: Workload) -> Any:
    processor = AutoProcessor.from_pretrained(work.model, padding_side="left")
    processor.image_processor.do_resize = False
    if isinstance(work.family, SmolVLM):
        template = processor.chat_template.replace("| capitalize", "| replace('tool', 'user') | capitalize")
        processor.chat_template = template.replace("<end_of_utterance>", _SMOL_CALLS + "<end_of_utterance>")
        processor.tokenizer.response_template = _SMOL_RESPONSE
    return processor


def _padded(episodes: list[Episode], side: str) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(each.prompt.ids + each.suffix.ids) for each in episodes]
    ids, mask = (pad_sequence(each, True, padding_side=side) for each in (rows, [torch.ones_like(row) for row in rows]))
    return ids, mask


def stock_inputs(processor: Any, episodes: list[Episode], side: str) -> dict[str, Tensor]:
    ids, mask = _padded(episodes, side)
    images = [[picture.image for picture in each.prompt.pictures + each.suffix.pictures] for each in episodes]
    inputs = {"input_ids": ids, "attention_mask": mask, **processor.image_processor(images, return_tensors="pt")}
    return inputs | (
        {"mm_token_type_ids": (ids == processor.image_token_id).int()} if "image_grid_thw" in inputs else {}
    )
