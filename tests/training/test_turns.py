"""Advantages and KL terms by turn, against a plain pass over each trace with the loss written out."""

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train import RTWIConfig
from rtwi_train.data.withholding import withhold_answers
from rtwi_train.training.config import LOSS_UNITS

pytestmark = pytest.mark.slow
BETA = 0.7


def plain_update(folder, trainer, has_kl):
    """One step of SGD. On policy, every one of trl's losses has the gradient of advantage x log-probability."""
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder), trainer.model.peft_config["default"])
    tiny.wake_lora(model)
    processor = trainer.processing_class
    episodes = [episode for group in trainer.roll_out(trainer.task.questions) for episode in group]
    assert any(len(set(episode.trace.turn_advantages)) > 1 for episode in episodes)
    sums, lengths = [], torch.tensor([len(episode.sampled) for episode in episodes])
    for episode in episodes:
        trace, logps = episode.trace, tiny.plain_logps(model, processor, episode)
        with torch.no_grad(), model.disable_adapter():
            reference = tiny.plain_logps(model, processor, episode)
        kl = (reference - logps).exp() - (reference - logps) - 1
        kl = kl * (logps - logps.detach()).exp() if trainer.args.use_bias_correction_kl else kl
        total = 0
        for number, (first, last) in enumerate(trace.turn_boundaries, 1):
            is_answer = number == len(trace.turns)
            advantage = trace.advantage if is_answer or trace.zoom_advantage is None else trace.zoom_advantage
            total += (BETA * has_kl(trace, is_answer) * kl - advantage * logps)[first : last + 1].sum()
        sums.append(total)
    divisors = {"grpo": lengths, "sapo": lengths, "dr_grpo": 600, "luspo": 1}
    (torch.stack(sums) / divisors.get(trainer.args.loss_type, lengths.float().mean())).mean().backward()
    return {name: -gradient for name, gradient in tiny.gradients(model).items()}


def check(folder, out, has_kl, **options):
    options = {**tiny.SETTINGS, **tiny.STEP, "learning_rate": 1.0, **options}
    options |= {"unlabelled": True, "beta": BETA, "zoom_box_weight": 1.0}
    rows = withhold_answers(tiny.questions(2), 0.5)
    trainer = tiny.ScriptedTrainer(folder, RTWIConfig(output_dir=str(out), **options), rows)
    tiny.wake_lora(trainer.model)
    expected = plain_update(folder, trainer, has_kl)
    tiny.assert_close(tiny.update_of(trainer), expected)


def unlabelled_answers(trace, is_answer):
    return is_answer and trace.ground_truth is None


@pytest.mark.parametrize("loss_type", LOSS_UNITS)
def test_every_loss(folders, tmp_path, loss_type):
    check(folders["qwen"], tmp_path, unlabelled_answers, loss_type=loss_type, max_tokens_per_pass=200)


@pytest.mark.parametrize(
    ("kl_on", "has_kl"), [("answers", lambda _, is_answer: is_answer), ("all", lambda *_: True)], ids=["answers", "all"]
)
def test_other_turns_under_the_kl_term(folders, tmp_path, kl_on, has_kl):
    check(folders["smol"], tmp_path, has_kl, kl_on=kl_on, activation_checkpointing=True)


def test_on_the_plain_back_end(folders, tmp_path):
    check(folders["qwen"], tmp_path, unlabelled_answers, backend="plain")
