from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError
from rtwi_train.core.trace_files import write_traces
from traces import changed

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


def test_rows_without_boxes_are_refused_before_the_model_loads(tmp_path):
    first, second = tiny.questions(2)
    with pytest.raises(InputError, match="1 of 2 rows fail that; the first, id 'q1', has 0"):
        cold_start("/no/model", tmp_path, [first, replace(second, boxes=[])])
