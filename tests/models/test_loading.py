import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import geoattack as ga
from tests.models.poincare_reference import Reference, noisy_resnet
from tests.support import random_spd, relative_error, shared_path

VERSION_1 = Path(__file__).with_name("version_1")  # written by the first release: never replace these
MODELS = {
    "textbook": lambda: noisy_resnet(classes=3, curvature=0.7).float(),
    "authors": lambda: noisy_resnet("authors", depth=14),
    "euclidean": lambda: ga.models.EuclideanResNet(8, np.array([2, 3, 4]), curvature=0.5).eval(),
    "spdnet": lambda: ga.models.SPDNet((4, 5, 3), 2, 0.5, "second_moment", orthonormal=False).half(),
}


@pytest.fixture
def golden():
    with np.load(shared_path("golden/poincare_resnet_tiny.npz")) as file:
        return {key: torch.from_numpy(file[key]) for key in file}


@pytest.fixture
def state(golden):
    return {key.removeprefix("state/"): value for key, value in golden.items() if key.startswith("state/")}


@pytest.fixture
def load_pickled(tmp_path):
    def load(contents):
        torch.save(contents, tmp_path / "weights.pth")
        return ga.models.load(tmp_path / "weights.pth")

    return load


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_comes_back_the_same(name, tmp_path):
    model, x = MODELS[name](), random_spd(2, n=4) if name == "spdnet" else torch.rand(2, 3, 6, 6)
    ga.models.save(model, tmp_path / "model")
    random_state = torch.get_rng_state()
    loaded = ga.models.load(tmp_path / "model")
    (tmp_path / "model").write_bytes(b"")
    assert torch.equal(torch.get_rng_state(), random_state) and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize("name", ["poincare_textbook", "poincare_authors", "euclidean", "spdnet"])
def test_files_of_version_1_still_give_their_outputs(name):
    expected = load_file(VERSION_1 / "expected.safetensors")
    logits = ga.models.load(VERSION_1 / f"{name}.safetensors")(expected[f"{name}.input"])
    assert relative_error(logits, expected[f"{name}.logits"]) < 1e-5


def test_a_failed_save_keeps_the_old_file(tmp_path):
    model, path = MODELS["textbook"](), tmp_path / "model.safetensors"
    ga.models.save(model, path)
    before = path.read_bytes()
    model.fc.bias.data[0] = math.nan
    with pytest.raises(ValueError, match=r"fc\.bias is not finite"):
        ga.models.save(model, path)
    with pytest.raises(TypeError, match="save takes one of"):
        ga.models.save(torch.nn.Linear(2, 2), path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("tensors", {"bn.centre": None}, "missing key bn.centre"),
        ("tensors", {"extra": torch.ones(1)}, "unexpected key extra"),
        ("tensors", {"fc.bias": torch.ones(4)}, r"fc.bias has shape \(4,\), not \(3,\)"),
        ("tensors", {"fc.bias": torch.ones(3, dtype=torch.int64)}, "fc.bias cannot have dtype"),
        ("tensors", {"bn.spread": torch.tensor(math.inf)}, "bn.spread is not finite"),
        ("tensors", {"bn.running_variance": torch.tensor(-1.0)}, "bn.running_variance .* negative"),
        ("metadata", {"geoattack_format": "2"}, "version 2 is newer .* upgrade"),
        ("metadata", {"geoattack_format": "one"}, "not a format version"),
        ("metadata", {"geoattack_format": None, "model": None}, "key"),
        ("metadata", {"model": "Other"}, "the model 'Other'"),
        ("metadata", {"architecture": "{"}, "not JSON"),
        ("architecture", {"curvature": 0}, "curvature must be positive"),
        ("architecture", {"curvature": math.nan}, "curvature must be positive"),
        ("architecture", {"curvature": None}, "must give exactly"),
        ("architecture", {"depth": 6 * 10**12 + 2}, "layers, but the file only"),
        ("architecture", {"depth": 8e12}, "architecture is not valid"),
        ("architecture", {"widths": [10**6, 4, 5]}, "conv.weight has shape"),
        ("architecture", {"widths": [10**30] * 3}, "architecture is not valid"),
        ("architecture", {"classes": "three"}, "architecture is not valid"),
        ("architecture", {"variant": "other"}, "variant must be"),
    ],
)
def test_a_fault_in_our_file_is_named(part, change, message, tmp_path):
    ga.models.save(MODELS["textbook"](), tmp_path / "good")
    with safe_open(tmp_path / "good", "pt") as file:
        metadata = file.metadata()
    parts = {"tensors": load_file(tmp_path / "good"), "architecture": json.loads(metadata.pop("architecture"))}
    parts["metadata"] = metadata
    parts[part] = {key: value for key, value in (parts[part] | change).items() if value is not None}
    save_file(
        parts["tensors"], tmp_path / "bad", {"architecture": json.dumps(parts["architecture"])} | parts["metadata"]
    )
    with pytest.raises(ValueError, match=f"cannot load .*bad: .*{message}"):
        ga.models.load(tmp_path / "bad")


@pytest.mark.parametrize("write", [ga.models.save, lambda model, path: torch.save(model.state_dict(), path)])
@pytest.mark.parametrize("length", [0, 5, 100, -10])
def test_a_truncated_file_is_named(write, length, tmp_path):
    path = tmp_path / "model"
    write(MODELS["textbook"](), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        ga.models.load(path)


def test_code_in_a_pickle_is_refused_and_not_run(load_pickled, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for contents in {"fc.bias": Touches()}, torch.nn.Linear(2, 2):
        with pytest.raises(ValueError, match="refers to code"):
            load_pickled(contents)
    assert not (tmp_path / "touched").exists()


def test_other_files_are_refused(load_pickled):
    with pytest.raises(ValueError, match="not a state dict"):
        load_pickled([torch.ones(1)])
    with pytest.raises(ValueError, match="is neither a file from"):
        load_pickled({"weight": torch.ones(1)})
    with pytest.raises(FileNotFoundError, match="poincare-resnet20-cifar10"):
        ga.models.load("poincare-resnet20")


def test_the_authors_file_gives_their_logits_and_gradient(golden, state, load_pickled):
    model, x = load_pickled(state), (golden["input"] * 0.5 + 0.5).requires_grad_()
    logits = model(x)
    torch.nn.functional.cross_entropy(logits, golden["labels"]).backward()
    assert model.samples_interact and logits.dtype == torch.float64
    assert relative_error(logits, golden["logits"]) < 1e-12
    assert relative_error(model.features(x), golden["features"]) < 1e-12
    assert relative_error(x.grad * 0.5, golden["input_grad"]) < 1e-11
    assert relative_error(Reference(model)(x), golden["logits"]) < 1e-12
    single = load_pickled({key: value.float() for key, value in state.items()})(x.float())
    assert single.dtype == torch.float32 and relative_error(single, golden["logits"]) < 1e-5


def test_every_kind_of_the_authors_models_loads(load_pickled):
    for name, shapes in json.loads(shared_path("golden/poincare_resnet_keys.json").read_text()).items():
        kind, *widths, _, depth = name.split("-")
        state = {key: torch.rand(shape) / 10 for key, shape in shapes.items()}
        state |= {key: torch.tensor(1.0) for key in state if key.endswith("isp_c")}
        state |= {key: torch.tensor(7) for key in state if key.endswith("num_batches_tracked")}
        model, x = load_pickled(state).double(), torch.rand(2, 3, 4, 4).double()
        assert (model.depth, model.widths) == (int(depth), tuple(map(int, widths)))
        assert model.hyperbolic == (kind != "euclidean") and model(x).isfinite().all()
        if kind == "euclideanwhypclass":
            assert model.curvature == pytest.approx(math.log1p(math.e)) and torch.equal(
                model.fc.weight.T, state["fc.z"]
            )
            assert relative_error(model(x), Reference(model).linear(model.fc, model.features(x))) < 1e-9


def test_any_missing_key_of_the_authors_is_named(state, load_pickled):
    for key in [key for key in state if not key.startswith("group") or key.startswith("group2.0.")][::2]:
        with pytest.raises(ValueError, match=f"missing key {key}$"):
            load_pickled({other: value for other, value in state.items() if other != key})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("group2.1.conv1.weights", torch.ones(6, 54), "has shape"),
        ("fc.bias", torch.ones(()), "has shape"),
        ("fc.bias", torch.ones(9), "has shape"),
        ("group1.0.conv1.bias", torch.ones(5), "has shape"),
        ("conv.weights", torch.ones(26, 4), "has shape"),
        ("fc.z", "text", "is not a dense tensor"),
        ("bn.norm.mean", torch.full((4,), math.nan), "is not finite"),
        ("bn.norm.var", torch.tensor(-1.0), "is a variance"),
        ("conv.ball.isp_c", torch.tensor(0.0), "gives the curvature 0.0"),
        ("conv.ball.isp_c", torch.tensor(0.2), "and fc.ball.isp_c differ"),
        ("fc.extra", torch.ones(1), "$"),
    ],
)
def test_a_fault_in_the_authors_file_is_named(key, value, message, state, load_pickled):
    with pytest.raises(ValueError, match=f"{key} ?{message}"):
        load_pickled(state | {key: value})
