"""torch's `varlen_attn` over pages, as its documentation describes it. The real one needs a GPU."""

import torch


def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, seqused_k, block_table, scale, return_aux, **_):
    """Returns the output [queries, heads, head size] and the log-sum-exp [heads, queries]."""
    assert all(table.dtype == torch.int32 for table in (cu_seq_q, cu_seq_k, seqused_k, block_table)) and return_aux.lse
    assert len(cu_seq_q) == len(cu_seq_k) == len(seqused_k) + 1 == len(block_table) + 1 and cu_seq_q[-1] == len(query)
    assert query.dtype == key.dtype == value.dtype and query.size(1) == key.size(2)
    outputs, lses = [], []
    for start, end, length, pages in zip(
        cu_seq_q.tolist(), cu_seq_q[1:].tolist(), seqused_k.tolist(), block_table, strict=False
    ):
        assert end - start <= max_q and length <= max_k
        used = pages[: -(-length // key.size(1))].long()
        keys, values = (pool[used].flatten(0, 1)[:length].float() for pool in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype).contiguous(), torch.cat(lses, 1).contiguous()
