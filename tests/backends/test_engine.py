import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train.backends.sampling import draw, measure
from rtwi_train.backends.shared_prefix.cache import SharedCache
from rtwi_train.core.sampling import Sampling

NO_BAN = torch.tensor([], dtype=torch.long)


@pytest.mark.parametrize("at_once", [8192, 1])
def test_sampler_trainer_and_plain_model_agree_over_turns_with_crops(
    any_folder, tmp_path, monkeypatch, at_once, branches
):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cache.SPARE_TOKENS", 1)
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.engine.TOKENS_AT_ONCE", at_once)
    trainer = tiny.scripted_trainer(any_folder, tmp_path)
    with tiny.forced(trainer.environment.family):
        groups = tiny.sample(trainer.backend, trainer.environment, tiny.questions(3), 4, Sampling(0.5))
    episodes = [episode for group in groups for episode in group]
    assert [len(episode.trace.turns) for episode in episodes] == [1, 2, 3, 2] * 3

    sampled = torch.tensor([value for episode in episodes for value in episode.trace.logprob])
    torch.testing.assert_close(sampled, tiny.logps(trainer, episodes), rtol=1e-4, atol=0)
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


def test_each_image_is_encoded_once_and_each_token_read_once(folder, tmp_path, monkeypatch):
    trainer = tiny.scripted_trainer(folder, tmp_path)
    family, encoded, read = trainer.backend.family, [], []
    encode = family.encode
    monkeypatch.setattr(family, "encode", lambda model, new: encoded.extend(new) or encode(model, new))
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    (question,) = tiny.questions(1)
    # In waves of four, which read the prompt no more often than one wave would.
    with tiny.forced(family):
        groups = tiny.sample(trainer.backend, trainer.environment, [question] * 2, 8, batch_size=4)
    assert sum(read) == sum(len(group[0].prompt) - 1 + sum(len(each.suffix) for each in group) for group in groups)
    tiny.logps(trainer, groups[0] + groups[1])
    assert len(encoded) == 1 + 3  # the overview and three different crops, though 20 images were shown


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_free_sampling_matches_the_plain_model_in_any_batch(folder, batch_size):
    backend, environment = tiny.load(folder, max_turn_tokens=12)
    plain = AutoModelForImageTextToText.from_pretrained(folder)
    torch.manual_seed(0)
    groups = tiny.sample(backend, environment, tiny.questions(2), 3, batch_size=batch_size)
    assert [(each.trace.qid, each.trace.idx) for each in groups[1]] == [("q1", 0), ("q1", 1), ("q1", 2)]
    assert len({tuple(episode.trace.token_ids) for group in groups for episode in group}) == 6
    for episode in groups[0] + groups[1]:
        expected = tiny.plain_logps(plain, backend.family.processor, episode).detach()
        torch.testing.assert_close(torch.tensor(episode.trace.logprob), expected, rtol=1e-4, atol=0)


def test_one_long_trace_costs_only_its_own_tokens():
    cache = SharedCache([10] * 8, 8, torch.device("cpu"))
    cache.prefill(list(range(8)))(0, *torch.ones(3, 80, 1, 4), 1.0)
    cache.decode(list(range(64)))(0, *torch.ones(3, 64, 1, 4), 1.0)
    cache.keep([13])
    for _ in range(300):
        cache.decode([13])(0, *torch.ones(3, 1, 1, 4), 1.0)
    assert cache._own[0].numel() < 2 * 4 * 2 * 300


@settings(max_examples=40)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 4), st.randoms())
def test_the_cache_attends_as_each_row_would_alone(prompt_lengths, size, rng):
    """Rows decode, read and leave in any order. Then a second cache takes over the prompts."""
    torch.manual_seed(0)
    groups = list(range(len(prompt_lengths)))
    cache, states = SharedCache(prompt_lengths, size, torch.device("cpu")), torch.randn(2, sum(prompt_lengths), 2, 4)
    cache.prefill(groups)(0, torch.randn(states.size(1), 4, 4), *states, 0.5)
    prompts = list(states.split(prompt_lengths, 1))
    for _ in range(2):
        seen = {row: prompts[row // size] for row in range(len(groups) * size)}
        while seen:
            cache.keep(sorted(seen))
            rows = rng.sample(sorted(seen), rng.randint(1, len(seen)))
            counts = [rng.randint(1, rng.choice([1, 1, 3])) for _ in rows]
            attend = cache.decode(rows) if max(counts) == 1 else cache.extend(rows, counts)
            query, new = torch.randn(sum(counts), 4, 4), torch.randn(2, sum(counts), 2, 4)
            outputs = attend(0, query, *new, 0.5)
            for row, *own, output in zip(
                rows, query.split(counts), new.split(counts, 1), outputs.split(counts), strict=True
            ):
                seen[row] = torch.cat([seen[row], own[1]], 1)
                key, value = seen[row].repeat_interleave(2, 2)
                weights = (0.5 * own[0][-1] * key).sum(-1).softmax(0)
                torch.testing.assert_close(output[-1], (weights[..., None] * value).sum(0))
            seen = {row: each for row, each in seen.items() if rng.randint(0, 3)}
        prompts.reverse()
        cache, earlier = SharedCache([each.size(1) for each in prompts], size, torch.device("cpu")), cache
        cache.take_prompts(earlier, dict(zip(groups, reversed(groups), strict=True)))


def test_a_trace_with_many_crops_waits_and_does_not_widen_the_cache_of_all(folders, monkeypatch):
    def script(idx):
        calls = [tiny.call(family, bbox_2d=[n, 0, 1000, 1000]) for n in range(0, 80, 10)]
        return ["\n".join(calls), "\\boxed{A}"] if idx == 0 else ["ab" * 200]

    def measured(cache, rows):
        attend = decode(cache, rows)
        sizes.append(cache._own[0][0, :, 0, :, :, 0].numel())
        return attend

    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cache.FREE_BYTES", 0)
    large = dict.fromkeys(("crop_min_pixels", "crop_max_pixels"), 448**2)
    (backend, environment), sizes = tiny.load(folders["qwen"], max_completion_length=9000, **large), []
    family = backend.family
    decode = SharedCache.decode
    monkeypatch.setattr(SharedCache, "decode", measured)
    with tiny.forced(family, script):
        [group] = tiny.sample(backend, environment, tiny.questions(1), 8)
    assert len(group[0].sampled) < 400 and len(group[0].suffix) > 1600
    assert max(sizes) < 8 * (1.25 * 401 + 64)
    expected = tiny.plain_logps(backend.model, family.processor, group[0])
    torch.testing.assert_close(torch.tensor(group[0].trace.logprob), expected, rtol=1e-4, atol=0)


def test_a_large_bias_in_the_keys_does_not_swamp_bfloat16_scores():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 41, 1, 8).bfloat16()
    query[..., 0], key[..., 0] = 10, 100
    cache = SharedCache([40], 1, torch.device("cpu"))
    cache.prefill([0])(0, query[:40], key[:40], value[:40], 1.0)
    exact = (key[:, 0].float() @ query[40, 0].float()).softmax(0) @ value[:, 0].float()
    torch.testing.assert_close(
        cache.decode([0])(0, query[40:], key[40:], value[40:], 1.0)[0, 0].float(), exact, rtol=0, atol=0.05
    )


def test_placeholders_are_never_sampled_however_likely(folder):
    backend, environment = tiny.load(folder, max_turn_tokens=10)
    config = backend.model.config
    wanted = torch.tensor([config.image_token_id, getattr(config, "video_token_id", config.image_token_id)])
    backend.model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, wanted, 50.0))
    [group] = tiny.sample(backend, environment, tiny.questions(1), 4)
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
    logits = torch.tensor(raw + [1e-20] * 20).log().repeat(20_000, 1)
    tokens = draw(logits, sampling, NO_BAN)
    measures = measure(logits, tokens, sampling.temperature)
    assert (tokens.bincount(minlength=4) / len(tokens)).tolist() == pytest.approx(expected, abs=0.01)
    assert measures[0, 0].item() == pytest.approx(-sum(p * math.log(p) for p in raw))
    torch.testing.assert_close(measures[:, 1], torch.tensor(raw).log()[tokens])


def test_bfloat16_autocast_stays_near_float32(folder, tmp_path):
    trainer = tiny.scripted_trainer(folder, tmp_path, max_turn_tokens=6)
    with torch.autocast("cpu", torch.bfloat16):
        [group] = tiny.sample(trainer.backend, trainer.environment, tiny.questions(1), 2)
        packed = tiny.logps(trainer, group)
    packed.sum().backward()
    exact = torch.cat([tiny.plain_logps(trainer.model, trainer.processing_class, episode) for episode in group])
    torch.testing.assert_close(packed, exact, rtol=0, atol=0.1)
    torch.testing.assert_close(torch.tensor(group[0].trace.logprob + group[1].trace.logprob), exact, rtol=0, atol=0.1)
