"""The advice of docs/embeddings.md, on the sentence embeddings that it was measured on."""

import pytest

from experiments.embeddings import head_scores
from tests.support import reference


@pytest.mark.slow
def test_shrunk_lda_beats_centroids_and_low_rank_is_far_behind_at_30_rows_a_class():
    data = reference("more/intents")
    lda, centroids, low_rank = (
        head_scores(data, head, size=30, seed=0)[0]
        for head in ("LDA, `OAS(standardize=False)`", "nearest centroid", "`LowRank(16)`")
    )
    assert lda < 0.04 < centroids < 0.055
    assert low_rank > 0.2
