"""Think-answer cycles, their rewards, the confidence generator, and text-only models."""

import json
import math
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tiny
from launching import ROOT, launch
from rtwi_train import InputError, Question, Reasoner, RTAPConfig, RTAPTrainer
from rtwi_train.cli import main
from rtwi_train.metrics.measures import count_oops
from rtwi_train.rollout.dialogue import FOLLOW_UP, INSTRUCTION, Cycles
from rtwi_train.rtap.confidence import examples_of
from rtwi_train.rtap.cycles import CutAfterRight, cycles_of
from rtwi_train.rtap.rewards import reliability_confidences, rtap_terms
from rtwi_train.rtwi.rewards import Reward
from rtwi_train.training.demonstrations import Demonstrations, Script

pytestmark = pytest.mark.rtap
OPTIONS = ["north", "east", "south", "west"]


@pytest.fixture(scope="module")
def environment(folders):
    return tiny.load(folders["text"], max_cycles=4, max_turns=8)[1]


def play(environment, replies, truth="A", training=False):
    environment = replace(environment, dialogue=CutAfterRight(1, 4)) if training else environment
    [[episode]] = tiny.begin(environment, [Question("q", None, "Where?", truth, OPTIONS)], 1)
    for reply in replies:
        if tiny.say(episode, environment.family, reply) is None:
            return episode
    raise AssertionError("the trace did not stop")


def cycles(letters):
    return [f"\\boxed{{{letter}}}<again>" for letter in letters[:-1]] + [f"\\boxed{{{letters[-1]}}}"]


def reward_of(trace, confidences):
    trace.scoring.confidences = confidences
    Reward(RTAPConfig().term_weights, "none", user_terms=rtap_terms(0.55, 1000)).assign([trace])
    return trace.reward


@pytest.mark.parametrize(
    ("replies", "training", "expected"),
    [
        (cycles("BA"), False, ("A", "answer", 2)),
        (cycles("AB"), False, ("B", "answer", 2)),  # the last answer counts
        (cycles("AB"), True, (None, "aborted", 1)),  # cut at the first right cycle
        (cycles("BA"), True, ("A", "answer", 2)),
        (cycles("BCDAB"), True, ("A", "answer", 4)),  # the depth
        (["\\boxed{B}<again>", "No idea<again>"], False, ("B", "answer", 2)),
        (["<again>"], False, (None, "no_answer", 1)),
        (["<again> \\boxed{B}"], False, ("B", "answer", 1)),
    ],
)
def test_how_cycles_end(environment, replies, training, expected):
    trace = play(environment, replies, training=training).trace
    assert (trace.answer, trace.stop_reason, trace.cycles) == expected


def test_cycles_have_the_tokens_of_the_chat_template_and_can_be_prescribed(environment):
    prompted = replace(environment, settings=replace(environment.settings, describe_tools=True), dialogue=Cycles(2, 4))
    episode, tokenizer = play(prompted, ["\\boxed{B}", "Oops, wait. \\boxed{A}"]), environment.family.processor
    texts = [
        f"Look. {INSTRUCTION}",
        "Where?\nA. north\nB. east\nC. south\nD. west",
        "\\boxed{B}",
        FOLLOW_UP,
        "Oops, wait. \\boxed{A}",
    ]
    roles = ["system", *["user", "assistant"] * 2]
    rendered = tokenizer.apply_chat_template(
        [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)], tokenize=False
    )
    assert episode.prompt.ids + episode.suffix.ids == tokenizer(rendered.removesuffix("\n"))["input_ids"]
    assert count_oops(episode.trace) == 2


def test_rewards_by_hand(environment):
    trace = play(environment, cycles("BCA"), training=True).trace
    length = -len(trace.token_ids) / 1000
    assert reward_of(trace, [0.4, 0.3, 0.55]) == pytest.approx(1 + 0.5 + 1 + 1 + length)
    assert reward_of(trace, [0.1, 0.3, 0.5]) == pytest.approx(1 + 1 + 0 + 1 + length)
    assert trace.rewards["confidence_rise"] == 1
    assert reward_of(play(environment, ["No idea"]).trace, [0.9]) < 1  # neither an answer nor the format
    trace.entropy = [0.2] * len(trace.entropy)
    trace.entropy[trace.turn_boundaries[0][1] - 1] = 2.0  # in the request for another cycle
    assert reliability_confidences(trace, 4) == pytest.approx([math.exp(-0.2)] * 3)


@pytest.mark.parametrize(
    "rate", [lambda n, right: float(right), lambda n, right: 0.6 + n / 10, lambda n, right: float(n > 0) + n / 99]
)
def test_listing_the_options_pays_no_more_than_one_guess(environment, rate):
    """Over all truths, under a perfect generator, a credulous one, and one that trusts later cycles, which is worst."""

    def expected(letters, correctness_alone=False):
        traces = [play(environment, cycles(letters), truth, training=True).trace for truth in "ABCD"]
        rewards = [
            reward_of(each, [rate(n, cycle.answer == each.ground_truth) for n, cycle in enumerate(cycles_of(each))])
            for each in traces
        ]
        return sum(each.rewards["correctness"] for each in traces) / 4 if correctness_alone else sum(rewards) / 4

    for letters in (each for count in (2, 3, 4) for each in list(permutations("ABCD", count))[::5]):
        assert expected(letters, correctness_alone=True) == expected("A", correctness_alone=True) == 1 / 4
        assert expected(letters) < expected("A")


def test_the_wording_of_a_correction_changes_no_reward(environment):
    plain, oops = (play(environment, ["\\boxed{B}<again>", f"{word} \\boxed{{A}}"]).trace for word in ("Oppz", "Oops"))
    assert (count_oops(plain), count_oops(oops), len(plain.token_ids)) == (0, 1, len(oops.token_ids))
    assert reward_of(plain, [0.2, 0.9]) == reward_of(oops, [0.2, 0.9])


def test_a_text_model_is_sampled_and_scored_as_a_plain_pass_would(folders, tmp_path):
    trainer = tiny.rtap_trainer(folders["text"], tmp_path, tiny.text_questions(2), max_turn_tokens=6)
    episodes = [each for group in RTAPTrainer.sample_groups(trainer, trainer.task.questions) for each in group]
    episodes += trainer.sample_groups(trainer.task.questions)[0]
    trainer.model.save_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = torch.cat([tiny.plain_logps(plain, None, episode) for episode in episodes])
    torch.testing.assert_close(tiny.logps(trainer, episodes), expected, rtol=1e-4, atol=0)
    drawn = torch.tensor([value for episode in episodes[:8] for value in episode.trace.logprob])
    torch.testing.assert_close(drawn, expected[: len(drawn)], rtol=1e-4, atol=0)


def test_the_generator_sees_one_cycle_learns_balanced_and_leaves_the_policy_alone(folders, tmp_path):
    trainer = tiny.rtap_trainer(folders["qwen"], tmp_path, confidence_learning_rate=0.01, train_vision=True)
    generator, [group] = trainer.generator, trainer.sample_groups(tiny.questions(1))
    examples = [example for episode in group for example in examples_of(episode, trainer.backend.family.tokens)]
    spelt = [trainer.backend.family.tokens.decode(each.suffix.ids) for each in examples]
    assert [text.rpartition("\\boxed{")[2] for text in spelt] == [letter + "}" for letter in "ABACBA"]
    assert [len(each.suffix.pictures) for each in examples] == [0, 0, 1, 0, 1, 0]
    before = tiny.trainable(trainer.model), tiny.logps(trainer, group)
    for _ in range(30):
        generator.learn(examples)
    assert all((rating > 0.5) == each.right for rating, each in zip(generator.rate(examples), examples, strict=True))
    assert generator.rate(examples) == pytest.approx([generator.rate([each])[0] for each in examples], abs=1e-5)

    uneven = examples[:1] * 5 + examples[1:2]
    right, wrong = generator.rate(examples[:2])
    assert generator.learn(uneven) == pytest.approx(-(math.log(right) + math.log(1 - wrong)) / 2, rel=1e-2)
    tiny.assert_close(tiny.trainable(trainer.model), before[0], 0)
    assert torch.equal(tiny.logps(trainer, group), before[1])
    assert all(each.grad is None for each in trainer.model.parameters())


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_policy_and_generator(folders, tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "confidence_pretraining_steps": 2}
    options |= {"confidence_samples": 2, "confidence_learning_rate": 0.01, "max_turn_tokens": 20}
    unbroken, resumed = (tiny.rtap_trainer(folders["qwen"], tmp_path / name, **options) for name in "ab")
    unbroken.train()
    resumed.train(str(tmp_path / "a/checkpoint-1"))
    for part in ("model", "generator"):
        tiny.assert_close(*(tiny.trainable(getattr(each, part)) for each in (resumed, unbroken)), 0)
    log = unbroken.state.log_history
    assert [entry.get("confidence/pretraining_step") for entry in log[:3]] == [1, 2, None]
    assert (log[2]["cycles/mean"], log[2]["cycles/cut"]) == (6 / 4, 1 / 4) and log[4]["confidence/loss"] < log[2][
        "confidence/loss"
    ]
    assert not [
        name for name in load_file(tmp_path / "a/checkpoint-3/adapter_model.safetensors") if "lora_" not in name
    ]


def test_demonstrations_have_up_to_three_cycles_and_end_right(folders):
    _, environment = tiny.load(folders["qwen"], max_cycles=4)
    asked = [replace(tiny.questions(1)[0], id=str(n), options=OPTIONS) for n in range(30)]
    traces = [episode.trace for episode in Demonstrations(environment, [Script(each) for each in asked])]
    assert {trace.cycles for trace in traces} == {1, 2, 3} and {trace.answer for trace in traces} == {"A"}
    assert [count_oops(trace) for trace in traces] == [
        sum(each.answer != trace.ground_truth for each in cycles_of(trace)) for trace in traces
    ]


def test_images_and_models_must_go_together(folders, tmp_path):
    with pytest.raises(InputError, match="'q0': a text-only model reads no image"):
        tiny.rtap_trainer(folders["text"], tmp_path)
    with pytest.raises(InputError, match="a Qwen3-VL model needs an image"):
        Reasoner(folders["qwen"]).ask(None, "What?")


@pytest.mark.slow
def test_a_text_model_from_cold_start_through_the_recipe_to_evaluation(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(8)))
    shared = {
        "data": "sums.csv",
        "columns": ["image=none"],
        "max_cycles": 3,
        "describe_tools": False,
        "system_prompt": "",
    }
    sft = {
        "model_name_or_path": folders["text"],
        "use_peft": False,
        "max_steps": 60,
        "learning_rate": 0.01,
        "max_turn_tokens": 30,
    }
    rtap = {"model_name_or_path": "sft", "max_steps": 2, "confidence_pretraining_steps": 1, "confidence_samples": 4}
    for name, options in (("sft", sft), ("rtap", rtap)):
        Path(f"{name}.yaml").write_text(json.dumps({**shared, **options, "output_dir": name}))
    main(["sft", "sft.yaml"])
    launch("one-gpu", ROOT / "recipes/rtap.py", "--config", "rtap.yaml")
    assert Path("rtap/confidence/weights.safetensors").exists()
    capsys.readouterr()
    main(
        ["eval", "--adapter", "rtap", "--data", "sums.csv", "--columns", "image=none", "--budget", "4", "--out", "out"]
    )
    summary = json.loads(Path("out/summary.json").read_text())["rtap"]
    assert 1 < summary["cycles"] <= 3 and summary["oops"] > 0 and "cycles  oops" in capsys.readouterr().out
    assert Reasoner(adapter="rtap", budget=8).ask(None, "What is 1 + 1?").answer
