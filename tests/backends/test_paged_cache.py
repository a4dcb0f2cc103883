"""The paged cache and both kinds of attention over it, against attention by hand."""

from itertools import groupby
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig

from paged_flash import varlen_attn
from rtwi_train.backends.shared_prefix import cache as paging
from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.cache import CachedTokens, PagedCache, bytes_a_token
from rtwi_train.backends.shared_prefix.paged_attention import FlashAttention, PageByPage

CONFIG = LlamaConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=8)


def new_cache(pages, dtype=torch.float32):
    with mock.patch.object(cpu, "PAGE_TOKENS", 3), mock.patch.object(paging, "PAGE_TOKENS", 3):
        cache = PagedCache(CONFIG, dtype, torch.device("cpu"), pages * 3 * bytes_a_token(CONFIG, dtype))
    for pool in cache.keys + cache.values:
        pool.fill_(torch.nan)  # as unwritten memory may be
    return cache


def decode(cache, kind, rows, query, new):
    lengths = torch.tensor([own.length + 1 for _, own in rows])
    slots = torch.tensor([cache.slots(own, own.length, own.length + 1)[0] for _, own in rows])
    attention = kind(cache, list(map(torch.from_numpy, kind.tables(cache, rows))), lengths)
    with mock.patch("torch.nn.attention.varlen.varlen_attn", varlen_attn):
        return attention(cache.keys[0], cache.values[0], slots, 0, query, *new, 0.5)


def by_hand(query, seen):
    key, value = seen.float().repeat_interleave(2, 2)
    return ((0.5 * query.float() * key).sum(-1).softmax(0)[..., None] * value).sum(0)


@pytest.mark.parametrize(("kind", "tuned"), [(PageByPage, True), (PageByPage, False), (FlashAttention, False)])
@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_rows_join_read_decode_and_leave_in_any_order(kind, tuned, seed):
    """The cache is only just large enough, so prompts and traces keep taking over each other's pages."""
    torch.manual_seed(seed)
    cache, states, rows = new_cache(24), {}, []

    def number(limit):
        return int(torch.randint(limit, ()))

    def read(context, holder, count):
        query, new = torch.randn(count, 4, 8), torch.randn(2, count, 2, 8)
        output = cache.extend([(context, holder, count)])[0](0, query, *new, 0.5)
        holder.length, states[holder] = holder.length + count, torch.cat([seen(holder), new], 1)
        torch.testing.assert_close(output[-1], by_hand(query[-1], seen(context, holder)))

    def seen(*holders):
        return torch.cat([states.get(holder, torch.empty(2, 0, 2, 8)) for holder in holders], 1)

    with mock.patch.object(cpu, "is_tuned", lambda device: tuned):
        for _ in range(12):
            prompt = CachedTokens()
            rows = [row for row in rows if number(4)] + [(prompt, CachedTokens()) for _ in range(1 + number(3))]
            while True:
                prompts = {shared: max(len(shared.pages), 3) for shared, _ in rows}
                traces = {own: max(len(own.pages), cache.pages_for(own.length + 4)) for _, own in rows}
                if sum(prompts.values()) + sum(traces.values()) <= cache.capacity:
                    break
                del rows[0]
            cache.arrange(prompts, traces)
            read(CachedTokens(), prompt, 1 + number(9))
            read(*rows[number(len(rows))], 1 + number(3))
            assert len([*groupby(shared for shared, _ in rows)]) == len(prompts)
            query, new = torch.randn(len(rows), 4, 8), torch.randn(2, len(rows), 2, 8)
            for row, ((shared, own), output) in enumerate(
                zip(rows, decode(cache, kind, rows, query, new), strict=True)
            ):
                own.length, states[own] = own.length + 1, torch.cat([seen(own), new[:, row, None]], 1)
                torch.testing.assert_close(output, by_hand(query[row], seen(shared, own)))


def test_a_large_bias_in_the_keys_does_not_swamp_bfloat16_scores(branches):
    torch.manual_seed(0)
    query, states = torch.randn(41, 4, 8).bfloat16(), torch.randn(2, 41, 2, 8).bfloat16()
    query[..., 0], states[0, ..., 0] = 10, 200
    cache, prompt, own = new_cache(20, torch.bfloat16), CachedTokens(), CachedTokens()
    cache.arrange({prompt: 14}, {own: 1})
    cache.extend([(CachedTokens(), prompt, 40)])[0](0, query[:40], *states[:, :40], 0.5)
    prompt.length = 40
    [output] = decode(cache, PageByPage, [(prompt, own)], query[40:], states[:, 40:])
    torch.testing.assert_close(output.float(), by_hand(query[40], states), rtol=0, atol=0.05)
