"""Our update against stock GRPOTrainer's, on the same traces and rewards."""

from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

import tiny
from rtwi_train.training.config import LOSS_UNITS


class StockTrainer(GRPOTrainer):
    """Only generation is replaced. Padding, images, advantages, the reference and the loss are trl's."""

    def _generate(self, prompts):
        rows = [self.episodes[int(prompt[-1]["content"])][n % 4] for n, prompt in enumerate(prompts)]
        self.rows = rows
        masks = [[int(at in row.sampled) for at in range(len(row.suffix))] for row in rows]
        images = [[picture.image for picture in row.prompt.pictures + row.suffix.pictures] for row in rows]
        completions = [[{"role": "assistant", "content": ""}] for _ in rows]
        return [r.prompt.ids for r in rows], [r.suffix.ids for r in rows], masks, completions, None, None, {}, images


def stock_trainer(ours, folder, out, options):
    model = AutoModelForImageTextToText.from_pretrained(folder)
    if ours.args.use_peft:
        model = get_peft_model(model, ours.model.peft_config["default"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(ours.model.get_parameter(name).requires_grad)
    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor.do_resize = False
    theirs = {name: value for name, value in options.items() if name != "use_peft"}
    args = GRPOConfig(str(out), **{"scale_rewards": "none", "max_completion_length": 600, **tiny.STEP, **theirs})
    prompts = Dataset.from_dict(
        {"prompt": [[{"role": "user", "content": str(n)}] for n in range(len(ours.task.questions))]}
    )
    trainer = StockTrainer(
        model, lambda **_: [row.trace.reward for row in trainer.rows], args, prompts, None, processor
    )
    tiny.wake_lora(trainer.model)
    trainer.episodes = ours.sample_groups(ours.task.questions)
    for group in trainer.episodes:
        ours.reward.assign([episode.trace for episode in group])
    return trainer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def counting_passes(trainer, update, passes):
    trainer.passes = len(passes)
    return update(passes)


def compare(folder, tmp_path, budgets=(100_000,), count=2, unanimous=(), **options):
    trainers = [
        tiny.scripted_trainer(folder, tmp_path, count, unanimous, max_tokens_per_pass=budget, **options)
        for budget in budgets
    ]
    stock = stock_trainer(trainers[0], folder, tmp_path, options)
    expected = tiny.update_of(stock)
    for trainer in trainers:
        trainer.update = partial(counting_passes, trainer, trainer.update)
        tiny.assert_close(tiny.update_of(trainer), expected)
        assert losses(trainer) == pytest.approx(losses(stock), rel=1e-4, abs=1e-6)
    return trainers


def test_default_step(any_folder, tmp_path):
    [trainer] = compare(any_folder, tmp_path, activation_checkpointing=True)
    assert abs(losses(trainer)[0]) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("loss_type", LOSS_UNITS)
def test_every_loss_split_or_not(folders, tmp_path, loss_type):
    """Two updates on one batch, so that the second has ratios to clip. One group is unanimous, and skipped."""
    options = {"num_iterations": 2, "max_steps": 2, "per_device_train_batch_size": 12}
    if loss_type not in ("sapo", "vespo", "cispo"):
        options["epsilon"] = 0.02
    if loss_type == "luspo":
        options |= {"importance_sampling_level": "sequence", "learning_rate": 0.01}
    budgets = (100_000, 200, 1)
    trainers = compare(folders["qwen"], tmp_path, budgets, 3, ["q1"], loss_type=loss_type, **options)
    whole, split, alone = (trainer.passes for trainer in trainers)
    assert whole == 1 < split < alone == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.5},
        {"beta": 0.5, "use_peft": False, "max_steps": 2},
        {"temperature": 0.7, "scale_rewards": "group"},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "loss_type": "grpo", "beta": 0.5},
    ],
    ids=str,
)
def test_other_options(folder, tmp_path, options):
    compare(folder, tmp_path, (100_000, 1), unanimous=["q1"], **options)


def test_a_batch_without_advantages_changes_nothing(folders, tmp_path):
    trainer = tiny.scripted_trainer(folders["qwen"], tmp_path, unanimous=["q0", "q1"])
    assert not any(torch.any(change) for change in tiny.update_of(trainer).values())
