"""The few lines that a PyTorch user would write, with no checks, for comparison on a GPU."""

import torch

VERSION = torch.__version__


def fit_lda(x, y, num_classes):
    counts = torch.bincount(y, minlength=num_classes)
    means = x.new_zeros(num_classes, x.shape[1]).index_add_(0, y, x) / counts[:, None]
    residuals = x - means[y]
    slopes = torch.linalg.solve(residuals.T @ residuals / len(x), means.T)
    return slopes, counts.log() - 0.5 * (means * slopes.T).sum(1)


def score_lda(model, x):
    return (x @ model[0] + model[1]).log_softmax(-1)


def _by_class(x, y, num_classes, spread):
    counts, means, spreads = [], [], []
    for k in range(num_classes):
        rows = x[y == k]
        counts.append(len(rows))
        means.append(rows.mean(0))
        spreads.append(spread(rows - means[-1]))
    return x.new_tensor(counts), torch.stack(means), torch.stack(spreads)


def fit_qda(x, y, num_classes):
    counts, means, covariances = _by_class(x, y, num_classes, lambda r: r.T @ r / len(r))
    # Products with the inverse factors score several times faster than triangular solves.
    lower, identity = torch.linalg.cholesky(covariances), torch.eye(x.shape[1]).to(x)
    return counts, means, torch.linalg.solve_triangular(lower, identity, upper=False)


def score_qda(model, x):
    def one_class(count, mean, whitening):
        whitened = (x - mean) @ whitening.T
        return count.log() + whitening.diagonal().log().sum() - 0.5 * whitened.square().sum(1)

    return torch.stack([one_class(*own) for own in zip(*model, strict=True)], 1).log_softmax(-1)


def fit_naive_bayes(x, y, num_classes):
    return _by_class(x, y, num_classes, lambda r: r.square().mean(0))


def score_naive_bayes(model, x):
    counts, means, variances = model
    pairs = zip(means, variances, strict=True)
    distances = torch.stack([((x - m).square() / v).sum(1) for m, v in pairs], 1)
    return (counts.log() - 0.5 * (variances.log().sum(1) + distances)).log_softmax(-1)


def label_data_sets(xs, ys, num_classes):
    """Fit QDA to each of `(B, n, d)`, and label its rows."""
    members = torch.nn.functional.one_hot(ys, num_classes).mT.to(xs.dtype)
    counts = members.sum(-1, keepdim=True)
    residuals = xs[:, None] - (members @ xs / counts)[:, :, None]
    covariances = (members[..., None] * residuals).mT @ residuals / counts[..., None]
    lower = torch.linalg.cholesky_ex(covariances).L
    whitened = torch.linalg.solve_triangular(lower, residuals.mT, upper=False)
    log_dets = lower.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    return (counts.log() - log_dets - 0.5 * whitened.square().sum(-2)).argmax(1)


FUNCTIONS = {
    "LDA": (fit_lda, score_lda),
    "QDA": (fit_qda, score_qda),
    "naive Bayes": (fit_naive_bayes, score_naive_bayes),
}


def tensors(x, y):
    """JAX's rows, uncopied, and its labels. What PyTorch has cached goes back to the device."""
    torch.cuda.empty_cache()
    return torch.from_dlpack(x.block_until_ready()), torch.from_dlpack(y).long()


def finished(function):
    """The function, returning only once the device has done its work."""

    def call(*arguments):
        result = function(*arguments)
        torch.cuda.synchronize()
        return result

    return call
