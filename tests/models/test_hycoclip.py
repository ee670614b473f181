import json
import math
import sys

import pytest
import torch
from torch.nn import functional

import geoattack as ga
from geoattack.models import hycoclip
from tests.dual_encoders import TINY, tiny_hycoclip
from tests.support import relative_error, shared_path

pytest.importorskip("open_clip")
TEXTS = ["a photo of a cat.", "Two dogs run and play in the snow by a frozen lake!", ""]
SCALARS = {"curv": 0.3, "visual_alpha": 0.05, "textual_alpha": 0.03, "logit_scale": 50}


def random_state(shapes):
    """Weights under which every part matters. The small class token and positions make LayerNorm's epsilon count."""

    def draw(key, shape):
        if key in SCALARS:
            return torch.tensor(math.log(SCALARS[key]))
        if key == "textual.attn_mask":
            return torch.ones(shape, dtype=torch.bool).triu(1)
        if key.startswith("pixel"):
            return 0.2 + 0.3 * torch.rand(shape)
        spread = (
            0.003 if key.endswith(("cls_token", "_embed")) else 0.3 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
        )
        return torch.empty(shape).uniform_(-2 * spread, 2 * spread) + (len(shape) == 1 and key.endswith("weight"))

    return {key: draw(key, tuple(shape)) for key, shape in shapes.items()}


def tiny_state(hyperbolic=True):
    return random_state({key: value.shape for key, value in tiny_hycoclip(hyperbolic).state_dict().items()})


class Specification:
    """The published network in float64, from nothing but its state dict."""

    def __init__(self, state, heads, text_heads):
        self.state, self.heads, self.text_heads = state, heads, text_heads

    def __getitem__(self, key):
        return self.state[key].double()

    def linear(self, x, name):
        return x @ self[f"{name}weight"].T + self[f"{name}bias"]

    def norm(self, x, name):
        unit = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return unit * self[f"{name}weight"] + self[f"{name}bias"]

    def blocks(self, x, prefix, names, heads, mask):
        for i in range(sum(key.startswith(prefix) and key.endswith(f"{names[0]}bias") for key in self.state)):
            norm1, qkv, out, norm2, up, down = (f"{prefix}{i}.{name}" for name in names)
            q, k, v = self.linear(self.norm(x, norm1), qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            mixed = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v
            x = x + self.linear(mixed.transpose(1, 2).flatten(2), out)
            hidden = self.linear(self.norm(x, norm2), up)
            x = x + self.linear(hidden * (1 + (hidden / 2**0.5).erf()) / 2, down)
        return x

    def head(self, features, tower):
        features = features @ self[f"{tower}_proj.weight"].T
        if "curv" not in self.state:
            return features
        c, v = self["curv"].exp(), self[f"{tower}_alpha"].exp() * features
        length = c.sqrt() * v.norm(dim=1, keepdim=True)
        x = length.clamp(max=math.asinh(2**15)).sinh() * v / length
        return torch.cat([(1 / c + x.square().sum(1, keepdim=True)).sqrt(), x], 1)

    def image(self, pixels):
        x = (pixels.double() - self["pixel_mean"]) / self["pixel_std"]
        x = functional.conv2d(x, self["visual.patch_embed.proj.weight"], self["visual.patch_embed.proj.bias"], 16)
        x = torch.cat([self["visual.cls_token"].expand(len(x), 1, -1), x.flatten(2).mT], 1) + self["visual.pos_embed"]
        names = "norm1.", "attn.qkv.", "attn.proj.", "norm2.", "mlp.fc1.", "mlp.fc2."
        return self.head(
            self.norm(self.blocks(x, "visual.blocks.", names, self.heads, 0), "visual.norm.")[:, 0], "visual"
        )

    def text(self, tokens):
        x = self.state["textual.token_embed.weight"][tokens].double() + self["textual.posit_embed"]
        names = "ln_1.", "attn.in_proj_", "attn.out_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj."
        x = self.blocks(x, "textual.resblocks.", names, self.text_heads, torch.full((77, 77), -torch.inf).triu(1))
        return self.head(self.norm(x, "textual.ln_final.")[tokens == 49407], "textual")


def assert_follows(model, specification, texts=TEXTS):
    pixels = torch.rand(1, 3, model.image_size, model.image_size)
    with torch.no_grad():
        pairs = [(model.encode_image(pixels), specification.image(pixels))]
        pairs.append((model.encode_text(texts), specification.text(model.tokenize(texts))))
    for ours, theirs in pairs:
        assert relative_error(ours, theirs) < 1e-5 and relative_error(ours[:, 1:], theirs[:, 1:]) < 1e-5


def golden(name):
    return json.loads(shared_path(f"golden/{name}.json").read_text(encoding="utf-8"))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Saves and loads, with the tiny towers standing in as a known size."""
    monkeypatch.setitem(hycoclip.SIZES, "tiny", TINY)

    def through_a_file(contents):
        torch.save(contents, tmp_path / "model.pth")
        return ga.models.load(tmp_path / "model.pth")

    yield through_a_file
    (tmp_path / "model.pth").unlink(missing_ok=True)


def test_a_file_with_the_published_keys_gives_the_specified_embeddings(load):
    state = random_state({key: entry["shape"] for key, entry in golden("hycoclip_vit_s_keys").items()})
    model = load({"model": state, "iteration": 500_000})
    assert (model.size, model.training) == ("S", False)
    assert (model.space.c, model.temperature) == pytest.approx((0.3, 0.02))
    assert_follows(model, Specification(state, 12, 8), TEXTS[:2])


@pytest.mark.parametrize(("size", "parameters"), [("S", 85_290_372), ("B", 149_619_972)])
def test_sizes_have_the_published_keys(size, parameters):
    with torch.device("meta"):
        model = ga.models.HyCoCLIP(size)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    ours = {
        key: {"shape": list(value.shape), "dtype": str(value.dtype)[6:]} for key, value in model.state_dict().items()
    }
    assert ours == golden(f"hycoclip_vit_{size.lower()}_keys")


@pytest.mark.parametrize("hyperbolic", [True, False])
def test_tiny_towers_follow_the_specification(load, hyperbolic):
    state = tiny_state(hyperbolic)
    model = load(state)
    assert model.space.geometry == ("lorentz" if hyperbolic else "cosine")
    assert_follows(model, Specification(state, 2, 2), [*TEXTS, "very " * 100])


def test_the_distance_from_the_origin_is_capped(load):
    state = tiny_state() | dict.fromkeys(["visual_alpha", "textual_alpha"], torch.tensor(5.0))
    model = load(state)
    assert_follows(model, Specification(state, 2, 2))
    assert model.encode_text("a cat")[0, 1:].norm().item() == pytest.approx(2**15 / 0.3**0.5, rel=1e-5)


def test_token_ids():
    for text, ids in golden("clip_tokens").items():
        assert ga.models.HyCoCLIP.tokenize([text]).tolist() == [ids + [0] * (77 - len(ids))]


def test_fresh_positions_code_the_row_and_then_the_column():
    positions = tiny_hycoclip().visual.pos_embed[0]
    frequencies = torch.tensor([1, 0.1, 0.01, 0.001])
    assert not positions[0].any()
    torch.testing.assert_close(
        positions[2], torch.cat([torch.zeros(4), torch.ones(4), frequencies.sin(), frequencies.cos()])
    )


@pytest.mark.parametrize("hyperbolic", [True, False])
def test_zero_shot_averages_the_features_of_a_class(load, hyperbolic):
    state = tiny_state(hyperbolic)
    model, features = load(state), load({k: v for k, v in state.items() if k == "logit_scale" or k not in SCALARS})
    prompts = features.encode_text(["a cat", "one cat", "a dog", "one dog"]).view(2, 2, -1)
    pixels = torch.rand(3, 3, 32, 32)
    if hyperbolic:
        classes = ga.lorentz.expmap0(functional.pad(0.03 * prompts.mean(1), (1, 0)), 0.3)
        distances = ga.lorentz.dist(model(pixels)[:, None], classes, 0.3)
    else:
        distances = 1 - torch.cosine_similarity(model(pixels)[:, None], functional.normalize(prompts, dim=2).mean(1), 2)
    torch.testing.assert_close(ga.models.ZeroShot(model, ["cat", "dog"], ["a {}", "one {}"])(pixels) / -50, distances)


def test_a_training_checkpoint_loads_without_its_configuration_library(load, tmp_path, monkeypatch):
    omegaconf, state = pytest.importorskip("omegaconf"), tiny_state()
    betas = omegaconf.OmegaConf.create({"optimizer": {"betas": [0.9, 0.98]}}).optimizer.betas
    torch.save({"model": state, "optimizer": {"param_groups": [{"betas": betas}]}}, tmp_path / "trained.pth")
    monkeypatch.setattr(omegaconf.ListConfig, "__setstate__", pytest.fail)
    assert torch.equal(ga.models.load(tmp_path / "trained.pth").pixel_mean, state["pixel_mean"])
    with pytest.raises(ValueError, match="refers to code"):
        load({"model": state, "scheduler": math.cos})


def test_loading_by_name(load, tmp_path, monkeypatch):
    state, asked = tiny_state(), []
    load({"model": state})
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *file: asked.append(file) or tmp_path / "model.pth")
    assert torch.equal(ga.models.load("meru_vit_b").pixel_std, state["pixel_std"])
    assert asked == [("avik-pal/hycoclip", "meru_vit_b.pth")]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: (tmp_path / "absent").read_bytes())
    with pytest.raises(OSError, match=r"cannot download hycoclip_vit_s.*pass its path"):
        ga.models.load("hycoclip_vit_s")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_mean": None}, "missing key pixel_mean"),
        ({"curv": None}, "missing key curv"),
        ({"pixel_std": torch.zeros(3, 1, 1)}, "pixel_std must be positive"),
        ({"visual_proj.weight": torch.zeros(512, 192)}, r"visual_proj.weight has shape \(512, 192\)"),
        ({"textual.attn_mask": torch.zeros(77, 77, dtype=torch.bool)}, "not causal"),
    ],
)
def test_a_bad_file_is_named(load, change, message):
    with pytest.raises(ValueError, match=message):
        load({"model": {key: value for key, value in (tiny_state() | change).items() if value is not None}})


def test_bad_arguments_are_named():
    model = tiny_hycoclip()
    for call, message in [
        (lambda: ga.models.HyCoCLIP("XL"), "size must be one of S, B, L"),
        (lambda: model(torch.rand(1, 3, 224, 224)), r"of shape \(batch, 3, 32, 32\)"),
        (lambda: model(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)), "must be floats"),
        (lambda: ga.models.ZeroShot(model, "cat"), "two or more classes"),
        (lambda: ga.models.ZeroShot(model, ["cat", "dog"], ["a photo"]), "template needs"),
        (lambda: ga.models.DualEncoder(model, model.encode_text, "sphere"), "geometry must be"),
        (lambda: ga.models.DualEncoder(model, model.encode_text, "lorentz", c=-1), "must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip.transformer", None)
    with pytest.raises(ModuleNotFoundError, match=r"open_clip.*geoattack\[clip\]"):
        ga.models.HyCoCLIP(TINY)
