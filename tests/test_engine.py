import math

import pytest
import tiny
import torch
from transformers import AutoModelForImageTextToText

from rtwi_train.rollout import engine
from rtwi_train.rollout.cache import GROWTH, SharedCache
from rtwi_train.rollout.loop import roll_out
from rtwi_train.rollout.sampling import Sampling, draw
from rtwi_train.training.packing import score

NO_BAN = torch.tensor([], dtype=torch.long)


@pytest.fixture
def forced(monkeypatch):
    """Makes the real engine draw the scripted tokens, and measure them as it would any."""

    def force(family):
        scripts = [[tiny.turn_ids(family, text) for text in script] for script in tiny.scripts(family)]
        sample_turns, queue = engine.TransformersEngine.sample_turns, []

        def scripted_turns(self, requests):
            self.turn = getattr(self, "turn", -1) + 1
            turns = [scripts[row % 4][self.turn] for row in requests]
            queue[:] = [[ids[at] for ids in turns if at < len(ids)] for at in range(max(map(len, turns)))]
            return sample_turns(self, requests)

        monkeypatch.setattr(engine.TransformersEngine, "sample_turns", scripted_turns)
        monkeypatch.setattr(torch, "multinomial", lambda *_: torch.tensor(queue.pop(0))[:, None])

    return force


def test_sampler_trainer_and_plain_model_agree_over_turns_with_crops(folder, tmp_path, forced, monkeypatch):
    monkeypatch.setattr("rtwi_train.rollout.cache.GROWTH", 1)
    trainer = tiny.scripted_trainer(folder, tmp_path)
    forced(trainer.policy.family)
    groups = roll_out(trainer.policy, trainer.environment, tiny.questions(3), 4, Sampling(0.5), 64)
    episodes = [episode for group in groups for episode in group]
    assert [len(episode.trace.turns) for episode in episodes] == [1, 2, 3, 2] * 3

    sampled = torch.tensor([value for episode in episodes for value in episode.trace.logprob])
    torch.testing.assert_close(sampled, score(trainer.policy, trainer.model, episodes)[0], rtol=1e-4, atol=0)
    for episode in episodes:
        logps = tiny.plain_logits(trainer.model, trainer.processing_class, episode).detach().log_softmax(-1)
        ranked = logps.sort(descending=True).values
        expected = {
            "entropy": torch.distributions.Categorical(logits=ranked[:, :10]).entropy(),
            "top20_logprob": ranked[:, :20].mean(-1),
            "vocab_logprob": logps.mean(-1),
        }
        for name, values in expected.items():
            torch.testing.assert_close(torch.tensor(getattr(episode.trace, name)), values, rtol=1e-4, atol=0)


def test_each_image_is_encoded_once_and_each_token_read_once(folder, tmp_path, forced, monkeypatch):
    trainer = tiny.scripted_trainer(folder, tmp_path)
    family, encoded, read = trainer.policy.family, [], []
    encode = family.encode
    monkeypatch.setattr(family, "encode", lambda model, new: encoded.extend(new) or encode(model, new))
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    forced(family)
    (question,) = tiny.questions(1)
    groups = list(roll_out(trainer.policy, trainer.environment, [question, question], 4, Sampling(), 64))
    assert sum(read) == sum(len(group[0].prompt) - 1 + sum(len(each.suffix) for each in group) for group in groups)
    score(trainer.policy, trainer.model, groups[0] + groups[1])
    assert len(encoded) == 1 + 3  # the overview and three different crops, though 10 images were shown


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_free_sampling_matches_the_plain_model_in_any_batch(folder, batch_size):
    policy, environment = tiny.load(folder, max_turn_tokens=12)
    plain = AutoModelForImageTextToText.from_pretrained(folder)
    torch.manual_seed(0)
    groups = list(roll_out(policy, environment, tiny.questions(2), 3, Sampling(), batch_size))
    assert [(each.trace.qid, each.trace.idx) for each in groups[1]] == [("q1", 0), ("q1", 1), ("q1", 2)]
    assert len({tuple(episode.trace.token_ids) for group in groups for episode in group}) == 6
    for episode in groups[0] + groups[1]:
        expected = tiny.plain_logps(plain, policy.family.processor, episode).detach()
        torch.testing.assert_close(torch.tensor(episode.trace.logprob), expected, rtol=1e-4, atol=0)


def test_one_long_trace_costs_only_its_own_tokens():
    cache, states = SharedCache([10] * 8, 8, torch.device("cpu")), torch.ones(1, 1, 4)
    for _ in range(300):
        cache.append([5], [1])(0, states, states, states, 1.0)
    assert cache._stores[0].size(1) < 2 * (80 + 300) + 64 * GROWTH


def test_placeholders_are_never_sampled_however_likely(folder):
    policy, environment = tiny.load(folder, max_turn_tokens=10)
    config = policy.model.config
    wanted = torch.tensor([config.image_token_id, getattr(config, "video_token_id", config.image_token_id)])
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, wanted, 50.0))
    [group] = roll_out(policy, environment, tiny.questions(1), 4, Sampling(), 64)
    for episode in group:
        assert not set(episode.trace.token_ids) & set(wanted.tolist())
        assert max(episode.trace.logprob) < -40  # measured before the ban


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.5, 0.3, 0.15, 0.05]),
        (Sampling(temperature=0.5), [0.25 / 0.365, 0.09 / 0.365, 0.0225 / 0.365, 0.0025 / 0.365]),
        (Sampling(top_k=2), [0.625, 0.375, 0, 0]),
        (Sampling(top_p=0.9), [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
    ],
)
def test_draws_follow_the_distribution_and_measures_ignore_it(sampling, expected):
    raw = [0.5, 0.3, 0.15, 0.05]
    torch.manual_seed(0)
    tokens, measures = draw(torch.tensor(raw + [1e-20] * 20).log().repeat(20_000, 1), sampling, NO_BAN)
    assert (tokens.bincount(minlength=4) / len(tokens)).tolist() == pytest.approx(expected, abs=0.01)
    assert measures[0, 0].item() == pytest.approx(-sum(p * math.log(p) for p in raw))
    torch.testing.assert_close(measures[:, 1], torch.tensor(raw).log()[tokens])


def test_bfloat16_autocast_stays_near_float32(folder, tmp_path):
    trainer = tiny.scripted_trainer(folder, tmp_path, max_turn_tokens=6)
    with torch.autocast("cpu", torch.bfloat16):
        [group] = roll_out(trainer.policy, trainer.environment, tiny.questions(1), 2, Sampling(), 64)
        packed, _ = score(trainer.policy, trainer.model, group)
    packed.sum().backward()
    exact = torch.cat([tiny.plain_logps(trainer.model, trainer.processing_class, episode) for episode in group])
    torch.testing.assert_close(packed, exact, rtol=0, atol=0.1)
    torch.testing.assert_close(torch.tensor(group[0].trace.logprob + group[1].trace.logprob), exact, rtol=0, atol=0.1)
