import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

from tests.estimators.lasso.test_online import (
    FORMS,
    ROUNDS,
    RUNS,
    empty,
    every_form,
    every_loss,
    play,
    rows,
    written_out,
)
from torchbandits.estimators.lasso import fit_on_support

RIDGE = 0.7


@every_form
@every_loss
def test_agrees_with_scikit_learn_on_the_selected_maps(form, loss):
    columns, rewards, played = data = rows(form)
    lasso = play(empty(form, loss), data)
    coef = fit_on_support(lasso, RIDGE)
    scores = torch.stack([lasso.scores(row[:, None], coef) for row in columns])
    if FORMS[form][1] is not None:
        scores = scores.take_along_dim(played[..., None], 2)
    for run in range(RUNS):
        x = written_out(form, columns[:, run], played[:, run])[:, lasso.norms[run] > 0].flatten(1)
        if loss == "squared":
            peer = Ridge(RIDGE, fit_intercept=False)
        else:
            peer = LogisticRegression(C=1 / RIDGE, fit_intercept=False, tol=1e-10)
        theta = peer.fit(x, rewards[:, run]).coef_.ravel() if x.numel() else []
        expected = x @ torch.tensor(theta, dtype=x.dtype)
        torch.testing.assert_close(scores[:, run, 0], expected, atol=1e-4, rtol=0)


def test_rows_after_the_last_fit_are_left_out():
    data = rows("shared columns")
    lasso = play(empty("shared columns"), data, slice(21))
    before = fit_on_support(lasso, RIDGE)
    torch.testing.assert_close(fit_on_support(play(lasso, data, slice(21, 30)), RIDGE), before)


def test_an_empty_support_gives_zeros_and_a_ridge_of_zero_is_refused():
    lasso = play(empty("per arm"), rows("per arm"), slice(ROUNDS))
    lasso.refit(100.0)
    assert not fit_on_support(lasso, RIDGE).any()
    with pytest.raises(ValueError, match="ridge"):
        fit_on_support(lasso, 0)
