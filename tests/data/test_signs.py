import numpy as np
import pytest
from PIL import Image

from rtwi_train import InputError
from rtwi_train.data import load_questions


def pixels(source):
    return [question.image().tobytes() for question in load_questions(f"signs:size=640,{source}")]


def test_scenes_are_seeded_and_splits_differ():
    train = pixels("count=20")
    assert pixels("count=5") == train[:5]
    assert len({*train, *pixels("count=20,split=test"), *pixels("count=20,seed=1")}) == 60


def test_difficulty_is_graded_in_finding_and_reading():
    assert len({question.category for question in load_questions("signs:count=100")}) == 9
    signs, contrast = [], []
    for level in ("easy", "medium", "hard"):
        questions = load_questions(f"signs:count=20,size=640,find={level},read={level}")
        saturation = np.asarray(questions[0].image().convert("HSV"))[50::160, 80::160, 1]
        signs.append((saturation > 200).sum())
        contrast.append(np.mean([np.asarray(each.image().crop(each.boxes[0])).std() for each in questions]))
    assert signs == [2, 5, 9]
    assert contrast == sorted(contrast, reverse=True)


def test_the_box_is_on_the_red_sign_over_a_photograph(tmp_path):
    Image.new("RGB", (300, 200), (1, 2, 3)).save(tmp_path / "photo.PNG")
    for question in load_questions(f"signs:count=10,size=640,backgrounds={tmp_path}"):
        image, (left, top, *_) = question.image(), question.boxes[0]
        red, green, blue = image.getpixel((left - 2, top - 2))
        assert red > 3 * max(green, blue)
        assert image.getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.slow
def test_the_digit_can_be_read_in_the_crop_and_not_in_the_overview():
    """A linear reader that is told where the sign is, and trained on 1,500 scenes."""
    questions = load_questions("signs:count=2000,size=640,find=easy")
    digits, views = np.array([int(question.answer) for question in questions]), {"crop": [], "overview": []}
    for question in questions:
        image, box = question.image().convert("L"), np.array(question.boxes[0])
        views["crop"].append(np.ravel(image.crop(tuple(box)).reduce(2)))
        views["overview"].append(np.ravel(image.resize((64, 64)).crop(tuple(box / 10 + [-1, -1, 1, 1]))))
    accuracy = {}
    for name, rows in views.items():
        inputs = np.c_[rows, np.ones(len(rows))]
        weights = np.linalg.lstsq(inputs[:1500], np.eye(10)[digits[:1500]])[0]
        accuracy[name] = ((inputs[1500:] @ weights).argmax(1) == digits[1500:]).mean()
    assert accuracy["crop"] > 0.95
    assert accuracy["overview"] < 0.25


@pytest.mark.parametrize("options", ["colour=red", "count=many", "count=0", "split=val", "backgrounds=/no/such"])
def test_bad_options(options):
    with pytest.raises(InputError, match="signs: "):
        load_questions(f"signs:{options}")
