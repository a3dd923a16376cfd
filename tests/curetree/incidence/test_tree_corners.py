"""The gate on two features that is proposed for a corner of a leaf."""

import numpy as np

from curetree.incidence.tree.corners import best_corner


def test_a_corner_is_cut_along_the_two_features_that_make_it():
    features = np.vstack((np.ones(2000), np.random.default_rng(0).normal(size=(4, 2000))))
    inside = features[2] - features[4] > 2.0
    data = np.ones(2000), inside - inside.mean()
    used, gate = best_corner(features, np.arange(5) > 0, *data, 1.0)
    assert sorted(used) == [0, 2, 4]
    assert np.mean((gate @ features > 0) != inside) < 0.01
    assert best_corner(features, np.arange(5) > 0, *data, data[1] @ data[1] + 1.0) is None
    assert best_corner(features, np.arange(5) == 2, *data, 1.0) is None
