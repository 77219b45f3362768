"""Works out which rows of a verifying step count.

The noise of sampling depends only on seed and position. Each row therefore samples the very token that it
would without drafts, provided that the drafts before it were right.
"""

from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nibbleflow.engine.batch import SamplingBatch
from nibbleflow.engine.messages import LogprobOutputs
from nibbleflow.engine.requests import RequestTable
from nibbleflow.kernels.sampling import FAILED
from nibbleflow.kernels.upload import IntArray


def accepted_rows(
    table: RequestTable, sampling: SamplingBatch, input_ids: IntArray, sampled_ids: IntArray
) -> NDArray[np.bool_]:
    """Mark each running request's rows, up to its first wrong draft or its stop token."""
    slots = sampling.slots
    is_first = np.diff(slots, prepend=-1) != 0
    ends = (sampled_ids == FAILED) | (table.stop_token_ids[slots] == sampled_ids[:, None]).any(axis=1)
    is_break = np.zeros(len(slots), bool)
    is_break[1:] = ends[:-1] | (input_ids[1:] != sampled_ids[:-1])
    num_breaks = np.cumsum(is_break)
    num_breaks_at_first = num_breaks[is_first][np.cumsum(is_first) - 1]
    return (num_breaks == num_breaks_at_first) & (table.request_id[slots] == sampling.request_ids)


def accepted_logprobs(messages: list[LogprobOutputs], is_accepted: NDArray[np.bool_]) -> list[LogprobOutputs]:
    """Keep the accepted rows. `is_accepted` has an entry for each row of the messages, in their order."""
    kept = []
    start = 0
    for message in messages:
        mask = is_accepted[start : start + len(message.ids)].tolist()
        start += len(message.ids)
        if any(mask):
            kept.append(
                LogprobOutputs(
                    list(compress(message.ids, mask)),
                    message.of_prompt,
                    list(compress(message.logprobs, mask)),
                    list(compress(message.top_logprobs, mask)),
                    list(compress(message.top_tokens, mask)),
                    list(compress(message.picked_logprobs, mask)),
                )
            )
    return kept
