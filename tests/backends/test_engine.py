import gc
import math
import random
import time
import weakref
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest
from transformers import AutoModelForImageTextToText

import paged_flash
import tiny
from rtwi_train import InputError, Question
from rtwi_train.backends.base import Request
from rtwi_train.backends.sampling import draw, measure
from rtwi_train.backends.shared_prefix import decoding
from rtwi_train.backends.shared_prefix.cache import bytes_a_token
from rtwi_train.backends.shared_prefix.engine import SharedPrefixEngine
from rtwi_train.core.sampling import Sampling
from rtwi_train.rollout.episode import Episode

pytestmark = pytest.mark.slow

NO_BAN = torch.tensor([], dtype=torch.long)


@pytest.mark.parametrize("at_once", [8192, 1])
def test_sampler_trainer_and_plain_model_agree_over_turns_with_crops(
    any_folder, tmp_path, monkeypatch, at_once, branches
):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.PAGE_TOKENS", 8)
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
    forward = trainer.backend.forward
    monkeypatch.setattr(trainer.backend, "forward", lambda *a, **k: read.append(len(a[1])) or forward(*a, **k))
    (question,) = tiny.questions(1)
    # In waves of four, which read the prompt no more often than one wave would.
    with tiny.forced(family):
        groups = tiny.sample(trainer.backend, trainer.environment, [question] * 2, 8, batch_size=4)
    observed = sum(len(row.suffix) - len(row.sampled) for group in groups for row in group)
    assert sum(read) == sum(len(group[0].prompt) - 1 for group in groups) + observed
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


def ids_of(groups):
    return [episode.trace.token_ids for group in groups for episode in group]


def test_a_seed_gives_the_same_traces_in_any_batch_and_on_both_back_ends(learner):
    def traces(name, batch_size):
        backend, environment = tiny.load(str(learner / "model"), backend=name, max_turn_tokens=24)
        torch.manual_seed(0)
        return ids_of(tiny.sample(backend, environment, tiny.questions(2), 4, batch_size=batch_size))

    assert traces("shared_prefix", 64) == traces("shared_prefix", 3) == traces("plain", 5)


def test_traces_are_parked_when_the_cache_is_full_and_end_the_same(folder, monkeypatch):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.PAGE_TOKENS", 8)
    backend, environment = tiny.load(folder, max_turn_tokens=200)
    brief = replace(environment, settings=replace(environment.settings, max_turns=1, max_turn_tokens=40))
    schedule, parked = SharedPrefixEngine._schedule, []

    def counting(engine):
        resident = [row for row in engine._rows.values() if row.own.length]
        rows = schedule(engine)
        parked.extend(row.request.transcript for row in resident if row not in rows)
        return rows

    def run(tokens):
        backend._cache_gb = tokens and tokens * bytes_a_token(backend.family.config, torch.float32) / 0.8e9
        torch.manual_seed(0)
        with tiny.forced(environment.family):
            scripted = tiny.sample(backend, environment, tiny.questions(2), 4)
        free = tiny.sample(backend, brief, tiny.questions(1), 12)
        return ids_of(free), torch.tensor([v for group in scripted + free for row in group for v in row.trace.logprob])

    monkeypatch.setattr(SharedPrefixEngine, "_schedule", counting)
    roomy = run(None)
    assert not parked
    tight = run(340)
    assert any(row.suffix.pictures for row in parked) and tight[0] == roomy[0]
    torch.testing.assert_close(tight[1], roomy[1], rtol=1e-4, atol=0)
    with pytest.raises(InputError, match=r"'q0': one trace of \d+ tokens does not fit in a cache of \d+. Lower"):
        run(60)


@pytest.mark.parametrize("cache_tokens", [None, 340])
def test_a_trace_keeps_its_pages_during_a_slow_call_if_there_is_room(folders, monkeypatch, cache_tokens):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.PAGE_TOKENS", 8)
    backend, environment = tiny.load(folders["qwen"], max_turn_tokens=200)
    backend._cache_gb = cache_tokens and cache_tokens * bytes_a_token(backend.family.config, torch.float32) / 0.8e9
    run_calls, forward, read = Episode.run_calls, backend.forward, []
    monkeypatch.setattr(type(environment.toolbox), "is_users", lambda *_: True)
    monkeypatch.setattr(
        Episode, "run_calls", lambda self, calls: time.sleep(0.1 * (self.trace.idx % 4)) or run_calls(self, calls)
    )
    monkeypatch.setattr(backend, "forward", lambda *a, **k: read.append(len(a[1])) or forward(*a, **k))
    with tiny.forced(environment.family):
        [group] = tiny.sample(backend, environment, tiny.questions(1), 8)
    once = len(group[0].prompt) - 1 + sum(len(row.suffix) - len(row.sampled) for row in group)
    assert sum(read) > once if cache_tokens else sum(read) == once
    plain = AutoModelForImageTextToText.from_pretrained(folders["qwen"])
    for episode in group:
        expected = tiny.plain_logps(plain, backend.family.processor, episode).detach()
        torch.testing.assert_close(torch.tensor(episode.trace.logprob), expected, rtol=1e-4, atol=0)


def test_the_cache_is_freed_when_sampling_ends_without_a_garbage_collection(folders, monkeypatch):
    backend, environment = tiny.load(folders["qwen"], max_turn_tokens=4)
    run, pools = decoding.Decoder.run, []
    monkeypatch.setattr(decoding.Decoder, "run", lambda *a: pools.append(weakref.ref(a[0]._cache.keys[0])) or run(*a))
    gc.disable()
    try:
        tiny.sample(backend, environment, tiny.questions(1), 2)
        assert pools and not any(pool() is not None for pool in pools)
    finally:
        gc.enable()


def test_image_features_are_kept_only_within_their_share(folders, tmp_path):
    def update(cache_gb):
        trainer = tiny.scripted_trainer(folders["qwen"], tmp_path, cache_gb=cache_gb)
        episodes = trainer.sample_groups(tiny.questions(1))[0]
        tiny.logps(trainer, episodes)
        pictures = {picture for episode in episodes for picture in episode.whole.pictures}
        return sum(part.nbytes for picture in pictures for part in picture.features or ()), tiny.logps(
            trainer, episodes
        )

    (everything, expected), (some, logps) = update(None), update(5e-5)
    assert 0 < some <= 0.2 * 5e4 < everything
    torch.testing.assert_close(logps, expected)


def test_the_batch_stays_full_while_traces_wait(folders, monkeypatch):
    backend, environment = tiny.load(folders["text"], max_turn_tokens=600)
    lengths = [min(int(random.Random(n).lognormvariate(4.5, 0.8)), 550) for n in range(48)]
    run, bursts = decoding.Decoder.run, []
    monkeypatch.setattr(decoding.Decoder, "run", lambda *a: bursts.append(len(a[1].rows)) or run(*a))
    with tiny.forced(environment.family, lambda idx: ["z" * lengths[idx]]):
        tiny.sample(backend, environment, [Question("q", None, "?", "A")], 48, batch_size=8)
    full = bursts.count(8)
    assert bursts[:full] == [8] * full and sum(lengths) / (sum(bursts) * decoding.BURST) > 0.85


@pytest.mark.parametrize(("period", "stopped_at"), [(1, 1216), (7, 1216), (256, 1216), (300, 3000)])
def test_a_turn_that_only_repeats_itself_is_stopped(period, stopped_at):
    request, tokens = Request(None, 3000, {-1}), [*range(1000, 1150), *(n % period for n in range(3000))]
    while not request.is_over:
        request.add(tokens[len(request.sample.ids)], [0.0], 0.0)
    assert len(request.sample.ids) == stopped_at


@pytest.mark.parametrize(
    ("name", "compiler", "sizes", "graphs"),
    [
        ("qwen", "aot_eager", [4, 9, 17, 3], [1, 2, 2, 2]),  # the second takes any size
        ("qwen", "inductor", [2, 2], [1, 1]),
        ("qwen35", "aot_eager", [2, 2], [2, 2]),  # one for each kind of layer
    ],
)
def test_decoding_compiles_whole_and_seldom_and_follows_the_adapter(
    folders, tmp_path, monkeypatch, name, compiler, sizes, graphs
):
    """As on a GPU, through torch's own `varlen_attn`, but for its kernel and the graph. A graph break is an error."""

    def kernel(*arguments):
        scale, _, _, lengths, pages, _ = arguments[8:]
        options = {"seqused_k": lengths, "block_table": pages, "scale": scale, "return_aux": AuxRequest(lse=True)}
        return *paged_flash.varlen_attn(*arguments[:7], **options), torch.zeros(2, dtype=torch.uint64)

    torch.library.register_kernel("torch_attn::_varlen_attn", "cpu", kernel)
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.is_tuned", lambda device: False)
    monkeypatch.setattr(decoding.FlashAttention, "fits", lambda cache: True)
    monkeypatch.setattr(decoding, "Graphed", lambda function, example: function)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    monkeypatch.setattr(decoding, "_compiled", cache(decoding._compiled.__wrapped__))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    trainer = tiny.scripted_trainer(folders[name], tmp_path, compile_decoding=True, max_turn_tokens=4, cache_gb=0.1)
    compiled = []
    for step, size in enumerate(sizes):
        tiny.wake_lora(trainer.model, 0.05 + step / 50)
        with trainer.whole_model():
            [group] = tiny.sample(trainer.backend, trainer.environment, tiny.questions(1), size)
        drawn = torch.tensor([value for episode in group for value in episode.trace.logprob])
        torch.testing.assert_close(drawn, tiny.logps(trainer, group), rtol=1e-4, atol=0)
        compiled.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert compiled == graphs


@pytest.mark.parametrize("asked", [None, True])
def test_a_compiled_step_that_is_wrong_gives_no_token(folders, monkeypatch, capsys, asked):
    backend, environment = tiny.load(folders["qwen"], max_turn_tokens=8)
    backend.compile_decoding, start = asked, decoding.Decoder.__init__

    def prefer_compiled(decoder, *args):
        start(decoder, *args)
        decoder._modes[0] = decoder._modes[0]._replace(compiled=True)

    monkeypatch.setattr(decoding.Decoder, "__init__", prefer_compiled)
    monkeypatch.setattr(decoding, "_compiled", lambda run_layer: lambda *a: run_layer(*a).roll(1, -1))
    if asked:
        with pytest.raises(InputError, match=r"compile_decoding is on, but compiled .* off by"):
            tiny.sample(backend, environment, tiny.questions(1), 1)
        return
    [[episode]] = tiny.sample(backend, environment, tiny.questions(1), 1)
    assert "Taking a slower way, because compiled decoding" in capsys.readouterr().err
    expected = tiny.plain_logps(backend.model, backend.family.processor, episode)
    torch.testing.assert_close(torch.tensor(episode.trace.logprob), expected, rtol=1e-4, atol=0)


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
    tokens = draw(logits, sampling, NO_BAN, torch.rand(len(logits)))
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
