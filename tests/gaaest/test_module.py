"""Each loss against a slow, literal float64 transcription of the paper, gradients included."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch_geometric.nn import GATConv

import tissuevi as tvi
from tissuevi.gaaest import _losses
from tissuevi.gaaest._decoders import ComponentDecoder, CountDecoder, Counts, GeneDecoder
from tissuevi.gaaest._layers import GraphAttention
from tissuevi.gaaest._module import SoftClusters
from tissuevi.gaaest._views import SplitViews
from tissuevi.linalg import ShiftedSparse, SparseMatrix


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same(fast, literal, inputs):
    torch.testing.assert_close(fast, literal)
    probe = torch.randn_like(fast)
    found, expected = (
        torch.autograd.grad(v, inputs, probe, retain_graph=True) for v in (fast, literal)
    )
    assert all(gradient.abs().max() > 0 for gradient in expected)
    torch.testing.assert_close(found, expected)


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def literal_local(z, z_prime, tau):
    def one(anchors, others, i):
        negatives = sum(
            torch.exp(cosine(anchors[i], others[j]) / tau) for j in range(len(z)) if j != i
        )
        return torch.log(negatives) - torch.log(torch.exp(cosine(anchors[i], others[i]) / tau))

    return sum(one(z, z_prime, i) + one(z_prime, z, i) for i in range(len(z))) / (2 * len(z))


def literal_global(z, z_prime, weight):
    def one(anchors, own, other):
        return sum(
            torch.log(torch.sigmoid(a @ weight @ own))
            + torch.log(1 - torch.sigmoid(a @ weight @ other))
            for a in anchors
        )

    s, s_prime = z.mean(dim=0), z_prime.mean(dim=0)
    return -(one(z, s, s_prime) + one(z_prime, s_prime, s)) / (2 * len(z))


def literal_context(z, z_prime, centroids, weight, gamma):
    def shares(spot, phis):
        odds = torch.stack([torch.exp(gamma * cosine(phi, spot)) for phi in phis])
        return odds / odds.sum()

    r = torch.stack([shares(spot, centroids) for spot in z.detach()])
    phis = torch.stack([(r[:, [k]] * z).sum(dim=0) / r[:, k].sum() for k in range(r.shape[1])])
    total = 0
    for spot, twin in zip(z, z_prime, strict=True):
        c = torch.sigmoid(shares(spot, phis) @ phis)
        total += torch.log(torch.sigmoid(c @ weight @ spot))
        total += torch.log(1 - torch.sigmoid(c @ weight @ twin))
    return -total / len(z)


@pytest.mark.parametrize("rows_per_block", [5, 256])
def test_local_loss(monkeypatch, rows_per_block):
    monkeypatch.setattr(_losses, "_ROWS_PER_BLOCK", rows_per_block)
    inputs = leaves((13, 4), (13, 4))
    assert_same(_losses.local_loss(*inputs, 0.5), literal_local(*inputs, 0.5), inputs)


def test_global_loss():
    inputs = leaves((13, 4), (13, 4), (4, 4))
    assert_same(_losses.global_loss(*inputs), literal_global(*inputs), inputs)


def test_context_loss():
    inputs = z, z_prime, weight = leaves((13, 4), (13, 4), (4, 4))
    clusters = SoftClusters(3, sharpness=5)
    clusters.centroids = start = torch.randn(3, 4, dtype=torch.float64)
    fast = _losses.context_loss(z, z_prime, clusters(z), weight)
    assert_same(fast, literal_context(z, z_prime, start, weight, 5), inputs)


def test_expanded_error_is_the_mean_squared_error():
    matrix, shift = sparse.random_array((13, 9), density=0.3, rng=0), torch.randn(2, 9).double()
    groups = torch.arange(13) % 2
    decoder, (latent,) = GeneDecoder(4, 6, 9).double(), leaves((13, 4))
    fast = decoder.error(
        decoder.decode(latent), ShiftedSparse(SparseMatrix.from_scipy(matrix), shift, groups)
    )
    literal = (
        (torch.tensor(matrix.toarray()) + shift[groups] - decoder.decode(latent).mean)
        .square()
        .mean()
    )
    assert_same(fast, literal, [latent, *decoder.parameters()])


def test_component_error_is_a_smoothed_distance():
    decoder, (latent, target) = ComponentDecoder(4, 9).double(), leaves((13, 4), (13, 9))
    pairs = zip(decoder(latent), target, strict=True)
    literal = sum(2 * torch.sqrt(torch.dist(h, x) ** 2 / 9 + 0.1) for h, x in pairs) / 13
    assert_same(
        decoder.error(decoder.decode(latent), target), literal, [latent, *decoder.parameters()]
    )


def test_clustering_space_keeps_the_distances_of_the_reconstruction():
    decoder, (latent,) = GeneDecoder(4, 6, 30).double(), leaves((13, 4))
    spaces = decoder.clustering_space(latent), decoder.decode(latent).mean
    torch.testing.assert_close(*map(torch.pdist, spaces))


def as_gatconv(layer, n_in):
    n_heads, width = len(layer.scorers), len(layer.scorers[0])
    is_last = layer.bias is not None
    conv = GATConv(n_in, width, n_heads, concat=not is_last, add_self_loops=False, bias=is_last)
    scorers = torch.stack(list(layer.scorers))[None]
    weights = {"lin.weight": layer.weight.T, "att_src": scorers[..., 0], "att_dst": scorers[..., 1]}
    weights |= {"bias": layer.bias} if is_last else {}
    return lambda *args: torch.func.functional_call(conv.double(), weights, args)


def edge_index(graph):
    """Senders above receivers, with an edge of weight w repeated w times."""
    return torch.stack([graph.columns, graph.rows]).repeat_interleave(graph.values.long(), dim=1)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("n_heads", [1, 3])
def test_attention_layer_equals_gatconv(n_heads, is_last, fuse):
    counts = np.random.default_rng(0).poisson(0.3, (15, 15)) + np.eye(15)
    graph = SparseMatrix.from_scipy(sparse.csr_array(counts))
    layer, (x,) = GraphAttention(5, 6, n_heads, is_last=is_last).double(), leaves((15, 5))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    assert layer.fuse
    layer.fuse = fuse
    fast = layer(x @ layer.weight, graph, graph.values)
    assert_same(fast, as_gatconv(layer, 5)(x, edge_index(graph)), [x, *layer.parameters()])


def test_paper_preset_step_equals_the_plain_algorithm():
    adata = tvi.datasets.synthetic_tissue(25, 20, 2)
    tvi.GAAEST.setup_anndata(adata)
    model = tvi.GAAEST(adata, "paper", n_hidden=8, n_latent=4, n_heads=2)
    module, permutation = model.module.double(), torch.randperm(25)
    genes, graph = model._inputs(None).part(np.arange(25), torch.device("cpu"))
    genes.shifts, genes.matrix.values = genes.shifts.double(), genes.matrix.values.double()
    graph.values = graph.values.double()
    module.clusters.centroids = start = torch.randn(7, 4, dtype=torch.float64)
    fast = module(
        {
            "X": genes,
            "graph": graph,
            "permutation": permutation,
            "core": None,
            "targets": genes,
        }
    )

    x = genes @ torch.eye(genes.shape[1], dtype=torch.float64)
    first, second = map(as_gatconv, module.encoder.layers, (x.shape[1], 8), strict=True)
    z, z_prime = (
        second(module.encoder.activations[0](first(view, edge_index(graph))), edge_index(graph))
        for view in (x, x[permutation])
    )
    literal = (
        10 * (x - module.generative(z)["px"].mean).square().mean()
        + literal_local(module.head(z), module.head(z_prime), 0.5)
        + literal_global(z, z_prime, module.global_discriminator)
        + literal_context(z, z_prime, start, module.context_discriminator, 100)
    )
    assert_same(fast[2].loss, literal, list(module.parameters()))


@pytest.mark.parametrize("overlap", [0, 1])
def test_split_views_share_no_spot_or_all(tissue, overlap):
    tvi.GAAEST.setup_anndata(tissue)
    model = tvi.GAAEST(tissue, smoothing=2)
    features, graph = model._inputs(None).part(np.arange(400), torch.device("cpu"))
    features.requires_grad_()
    views = SplitViews(0.5, overlap)(
        model.module.eval().encoder, features, graph, torch.arange(400)
    )

    def sources(view, spot):
        (gradient,) = torch.autograd.grad(view[spot].sum(), features, retain_graph=True)
        return set(gradient.abs().sum(dim=1).nonzero()[:, 0].tolist()) - {spot}

    for spot in (45, 210, 333):
        first, second = sources(views.real, spot), sources(views.partner, spot)
        assert first == second if overlap else not first & second
        assert len(first | second) >= 5


def test_count_error_is_the_multinomial_deviance_within_batches():
    rng = torch.Generator().manual_seed(0)
    values = torch.poisson(torch.full((300, 12), 3.0), rng)
    batches, latent = torch.arange(300) % 2, torch.randn(300, 3, generator=rng).requires_grad_()
    profiles = torch.rand(2, 12, generator=rng).softmax(dim=1)
    decoder = CountDecoder(3, 12)
    decoder.weight.data = torch.randn(3, 12, generator=rng)
    decoder.amplitude.fill_(0.5)

    centred = latent - torch.stack([latent[batches == n].mean(dim=0) for n in (0, 1)])[batches]
    flat = profiles[batches].log()
    null, fitted = (
        torch.distributions.Multinomial(logits=logits, validate_args=False).log_prob(values)
        for logits in (flat, flat + 0.5 * centred @ decoder.weight)
    )
    expected, inputs = 2 * (null - fitted).mean() / 0.25, (latent, decoder.weight)
    gradients = torch.autograd.grad(expected, inputs)
    for shift in (0, 5 * batches[:, None]):
        error = decoder.error(latent + shift, Counts(values, batches, profiles))
        torch.testing.assert_close(error, expected, rtol=1e-4, atol=0)
        torch.testing.assert_close(torch.autograd.grad(error, inputs), gradients, atol=1e-4, rtol=0)
