import pytest
import torch

from geoattack.evaluation import ranking
from geoattack.evaluation.ranking import rank, rank_alone
from geoattack.geometry.embedding import EmbeddingSpace
from tests.dual_encoders import GEOMETRIES, counted_ranks, textbook_distances


@pytest.fixture(params=GEOMETRIES)
def space(request, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK", (37, 90))
    return EmbeddingSpace(request.param, 0.6)


def scene(space, noise=0.25):
    """Images, and captions in no order, of which each image has at least one."""
    owners = torch.cat([torch.arange(80), torch.randint(80, (150,))])[torch.randperm(230)]
    tangents = 0.2 * torch.randn(80, 24)
    return space.from_tangent(tangents), space.from_tangent(tangents[owners] + noise * torch.randn(230, 24)), owners


@pytest.mark.parametrize("limit", [1, 10, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ranks_match_a_count(space, limit, dtype):
    images, captions, owners = scene(space, noise=0.45)
    expected = counted_ranks(textbook_distances(space, images, captions), owners)
    for found, counted in zip(rank(space, images.to(dtype), captions.to(dtype), owners, limit), expected, strict=True):
        assert len(counted.unique()) > 5
        assert torch.equal(found, counted.clamp(max=limit + 1))


def test_gaps_below_float32_rounding_are_decided_rightly(space):
    images, captions, owners = scene(space)
    images, captions = (p[:1] * (1 + 3e-7 * torch.randn_like(p)) for p in (images, captions))
    table = textbook_distances(space, images, captions)
    found = rank(space, images, captions, owners, 1000)
    assert all(map(torch.equal, found, counted_ranks(table, owners)))
    assert not torch.equal(found.image_to_text, counted_ranks(space.cdist(images, captions), owners)[1])


def test_a_tie_counts_against_the_model(space):
    images, captions, owners = scene(space, noise=0.01)
    assert all((ranks == 1).all() for ranks in rank(space, images, captions, owners))
    twice = rank(space, images.repeat(2, 1), captions.repeat(2, 1), torch.cat([owners, owners + 80]))
    assert all((ranks == 2).all() for ranks in twice)
    collapsed = rank(space, images[:1].expand(80, -1), images[:1].expand(230, -1), owners)
    assert all((ranks == 11).all() for ranks in collapsed)


def test_nan_is_never_a_hit(space):
    images, captions, owners = scene(space, noise=0.01)
    images[3] = torch.nan
    found = rank(space, images, captions, owners, 1000)
    assert torch.equal(found.text_to_image, torch.where(owners == 3, 1001, 2))
    assert torch.equal(found.image_to_text, torch.where(torch.arange(80) == 3, 1001, 1))


def test_one_moved_image_among_clean_ones(space):
    images, captions, owners = scene(space)
    moved = space.from_tangent(space.to_tangent(images) + 0.2 * torch.randn(80, 24))
    table, columns = textbook_distances(space, images, captions), torch.arange(230)
    table[owners, columns] = textbook_distances(space, moved, captions)[owners, columns]
    assert torch.equal(rank_alone(space, moved, images, captions, owners, 1000), counted_ranks(table, owners)[0])


def test_a_caption_needs_an_image(space):
    images, captions, owners = scene(space)
    with pytest.raises(ValueError, match="one of the 80 images"):
        rank(space, images, captions, owners - 1)
