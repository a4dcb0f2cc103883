import threading
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError
from rtwi_train.core.trace_files import write_traces
from rtwi_train.data.images import load_image
from rtwi_train.training.demonstrations import Demonstrations, Script
from traces import changed

pytestmark = pytest.mark.slow

STEP = {name: value for name, value in tiny.STEP.items() if name not in ("num_generations", "shuffle_dataset")}


def cold_start(folder, out, questions, **options):
    return ColdStartTrainer(
        folder, ColdStartConfig(output_dir=str(out), **{**tiny.SETTINGS, **STEP, **options}), questions
    )


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (1, 4)])
def test_the_update_is_that_of_plain_cross_entropy(folder, tmp_path, batch, accumulation):
    questions = [replace(each, answer="A" * 3**n) for n, each in enumerate(tiny.questions(4))]
    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    trainer = cold_start(folder, tmp_path, questions, use_peft=False, train_vision=True, **options)
    plain = AutoModelForImageTextToText.from_pretrained(folder)
    episodes = [trainer.train_dataset[n] for n in range(4)]
    loss = -torch.cat([tiny.plain_logps(plain, trainer.processing_class, episode) for episode in episodes]).mean()
    loss.backward()
    tiny.assert_close(tiny.update_of(trainer), {name: -0.1 * value.grad for name, value in plain.named_parameters()})
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("backend", tiny.BACKENDS)
def test_the_validation_loss_is_that_of_a_plain_pass_over_each_row(folders, tmp_path, backend):
    held_out = [replace(question, answer="A" * 3**n) for n, question in enumerate(tiny.questions(4))]
    tiny.write_questions(tmp_path / "held_out.jsonl", held_out)
    options = {"backend": backend, "max_steps": 2, "per_device_train_batch_size": 2}
    evaluation = {"eval_data": str(tmp_path / "held_out.jsonl"), "eval_limit": 3, "eval_steps": 1}
    trainer = cold_start(folders["qwen"], tmp_path / "a", tiny.questions(2), **options, **evaluation)
    update = tiny.update_of(trainer)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    trainer.save_model()
    plain = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(folders["qwen"]), tmp_path / "a")
    rows = Demonstrations(trainer.environment, [Script(question) for question in held_out])
    logps = torch.cat([tiny.plain_logps(plain, trainer.processing_class, rows[n]) for n in range(3)])
    assert len(set(losses)) == 2 and losses[-1] == pytest.approx(-logps.mean().item(), rel=1e-5)
    tiny.assert_close(update, tiny.update_of(cold_start(folders["qwen"], tmp_path / "b", tiny.questions(2), **options)))


def test_the_step_with_the_best_validation_loss_can_be_loaded_at_the_end(folders, tmp_path):
    tiny.write_questions(tmp_path / "held_out.jsonl", tiny.questions(1))
    options = {"eval_data": str(tmp_path / "held_out.jsonl"), "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}  # so that the last is not the best
    trainer = cold_start(folders["smol"], tmp_path / "run", tiny.questions(1), **options)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(max(losses)) and max(losses) > 1.001 * losses[-1]


def test_the_next_batchs_images_are_opened_during_the_step_before(folder, tmp_path):
    first, second = tiny.questions(2)
    in_step, opened, overlaps = threading.Event(), threading.Event(), []

    def slow_image():
        if trainer and trainer.is_in_train:
            overlaps.append(in_step.wait(5))
            opened.set()
        return load_image(second.image)

    def wait_for_image(*_):
        in_step.set()
        overlaps.append(opened.wait(5))

    trainer = None
    trainer = cold_start(folder, tmp_path, [first, replace(second, image=slow_image)], per_device_train_batch_size=1)
    trainer.args.train_sampling_strategy = "sequential"
    trainer.model.register_forward_pre_hook(wait_for_image)
    trainer.train()
    assert overlaps == [True, True]


@pytest.mark.parametrize("name", ["qwen", "thinking", "qwen25", "smol"])
def test_a_row_becomes_zooms_into_its_boxes_and_an_answer(folders, tmp_path, name):
    boxes = [[64, 32, 128, 96], [0, 0, 256, 128]]
    question = replace(tiny.questions(1)[0], boxes=boxes, options=["no", "yes"], answer="yes")
    trace = cold_start(folders[name], tmp_path, [question], max_completion_length=5).train_dataset[0].trace
    assert [turn.boxes for turn in trace.turns] == [boxes, []]
    assert trace.answer == "B"


def test_right_traces_replay_token_for_token(folder, tmp_path):
    _, environment = tiny.load(folder)
    [group] = tiny.scripted_groups(environment, tiny.questions(1))
    group[3].trace.pred_answer = "A"  # right, but with a failed call
    with (tmp_path / "traces.jsonl").open("w") as file:
        write_traces(file, [*(episode.trace for episode in group), changed(group[0].trace, control="no-tool")])
    replayed = cold_start(folder, tmp_path, tiny.questions(1), traces=str(tmp_path / "traces.jsonl")).train_dataset
    assert len(replayed) == 2
    for ours, original in ((replayed[0], group[0]), (replayed[1], group[2])):
        assert (ours.suffix.ids, ours.sampled) == (original.suffix.ids, original.sampled)
        assert [each.image for each in ours.suffix.pictures] == [each.image for each in original.suffix.pictures]
    with pytest.raises(InputError, match="'q0' is not in the data"):
        cold_start(folder, tmp_path, tiny.questions(2)[1:], traces=str(tmp_path / "traces.jsonl"))


def test_too_many_boxes_are_refused_before_the_model_loads(tmp_path):
    first, second = tiny.questions(2)
    with pytest.raises(InputError, match="'q1' has 9 boxes"):
        cold_start("/no/model", tmp_path, [first, replace(second, boxes=second.boxes * 9)])


def calling(name="image_zoom_in_tool", content="", **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def trajectory(*turns, images=1):
    messages = [{"role": "user", "content": "<image>What is it?"}, *turns]
    return {"images": [tiny.noise(448, 224, seed) for seed in range(images)], "messages": messages}


ANSWER = {"role": "assistant", "content": "<think>Now I see.</think>It is \\boxed{7}"}
CROP = {"role": "tool", "content": "<image>"}
ROOMY = {"max_pixels": 448 * 224}


@pytest.mark.parametrize("name", ["qwen", "thinking", "qwen25", "smol"])
def test_written_turns_are_taught_in_the_models_own_syntax(folders, tmp_path, name):
    first = calling(content="<think>Look right.</think>", bbox_2d=[500, 0, 1000, 1000])
    rows = [trajectory(first, CROP, calling(bbox_2d=[0, 500, 500, 1000], img_idx=1), CROP, ANSWER)]
    rows += [{"image": tiny.noise(64, 64), "question": "What?", "answer": "5"}]
    rows += [{"messages": [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]}]
    trainer = cold_start(folders[name], tmp_path, rows, **ROOMY)
    written, *plain = (trainer.train_dataset[number].trace for number in range(3))
    assert [turn.boxes for turn in written.turns] == [[[224, 0, 448, 224]], [[224, 112, 336, 224]], []]
    assert "Look right." in written.turns[0].text and "Now I see." in written.turns[2].text
    assert [(trace.answer, len(trace.turns)) for trace in (written, *plain)] == [("7", 3), ("5", 1), ("4", 1)]
    assert plain[1].turns[0].text.count("4") == 1


@pytest.mark.parametrize("name", ["qwen", "thinking"])
def test_a_trajectory_is_what_the_models_chat_template_makes_of_it(folders, tmp_path, name):
    zoom = calling(content="I will look.", bbox_2d=[500, 0, 1000, 1000], label="größe")
    row = trajectory(zoom, CROP, {"role": "assistant", "content": "\\boxed{7}"})
    trainer = cold_start(folders[name], tmp_path, [row])
    episode = trainer.train_dataset[0]
    overview, crop = ({"type": "image", "image": picture.image} for picture in episode.whole.pictures)
    thought = "<think>\n\n</think>\n\n" * (name == "thinking")
    messages = [
        {"role": "system", "content": "Look."},
        {"role": "user", "content": [overview, {"type": "text", "text": "What is it?"}]},
        {**zoom, "content": thought + zoom["content"]},
        {"role": "tool", "content": [crop]},
        {"role": "assistant", "content": thought + "\\boxed{7}"},
    ]
    inputs = trainer.processing_class.apply_chat_template(messages, tokenize=True, return_dict=True, do_resize=False)
    assert list(inputs["input_ids"][0][:-1]) == episode.whole.ids


def search(words: str) -> str:
    """Look something up.

    Args:
        words: What to look for.
    """
    return "found today"


def test_other_tools_results_come_from_the_row_or_else_from_the_tool(folders, tmp_path):
    stored = trajectory(
        calling("search", words="a"), {"role": "tool", "content": "found once<image>"}, ANSWER, images=2
    )
    rows = [stored, trajectory(calling("search", words="a"), CROP, ANSWER)]
    trainer = cold_start(folders["qwen"], tmp_path, rows, tools=[search])
    texts = [trainer.environment.family.tokens.decode(trainer.train_dataset[number].suffix.ids) for number in (0, 1)]
    assert "found once" in texts[0] and "found today" not in texts[0] and "found today" in texts[1]
    assert [len(trainer.train_dataset[number].suffix.pictures) for number in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([calling("search", words="a"), CROP, ANSWER], "turn 1 .* calls 'search', which is not among the tools"),
        ([calling(bbox_2d=[0, 0, 9, 9], img_idx=1), CROP, ANSWER], "turn 1 .* zooms into image 1"),
        ([calling(bbox_2d=[0, 0, 9, 9])], "turn 1 .* has 1 calls. The last has none"),
    ],
)
def test_a_trajectory_that_cannot_be_played_is_refused_at_the_start(folders, tmp_path, turns, cause):
    with pytest.raises(InputError, match=cause):  # beside a question and an answer, it still counts
        cold_start(folders["qwen"], tmp_path, [{**trajectory(*turns), "question": "What?", "answer": "7"}])
